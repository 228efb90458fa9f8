"""The model behind `divergence demo`: a small transformer that is silently wrong in float16.

Nothing is planted or emulated, and no PyTorch bug is needed. The model has a mistake that real ones have
had: a hand-written norm squares its input in the input's own dtype.
"""

from __future__ import annotations

import torch
from torch import nn

_WORDS, _WIDTH, _HEADS = 200, 64, 4


class RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        power = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(power + 1e-5) * self.weight


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.norm1 = RMSNorm()
        self.up = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.act = nn.GELU()
        self.down = nn.Linear(2 * _WIDTH, _WIDTH)
        self.norm2 = RMSNorm()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = self.norm1(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(self.act(self.up(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.block1, self.block2, self.block3 = Block(), Block(), Block()
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.block3(self.block2(self.block1(self.embed(words)))))


def build() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model = Transformer().eval()
    with torch.no_grad():
        # One outlier channel, as trained transformers have. It fits in float16; its square may not.
        model.block2.down.weight[7] *= 1000
    return model, torch.randint(_WORDS, (4, 32))
