"""The reference: two small blocks in torch."""

import torch
from torch import nn


def build():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2)
    ]
    return nn.Sequential(*blocks), torch.randn(4, 10, 32)
