"""Small models for the how-to pages. Each function gives a model and its batch."""

import torch
import torch.nn.functional as F
from torch import nn


def cnn():
    features = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 12 * 12, 10)), torch.randn(4, 3, 16, 16)


def pooled():
    """The ONNX exporter drops `divisor_override`."""
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(2, divisor_override=3)), torch.randn(2, 3, 10, 10)


def mlp(gelu="none"):
    """One weight of layer 4 is far larger than the rest, on an input that is always zero."""
    torch.manual_seed(0)
    hidden = (layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.GELU(gelu)))
    model = nn.Sequential(*hidden, nn.Linear(64, 10))
    with torch.no_grad():
        model[2].weight[0], model[2].bias[0], model[4].weight[0, 0] = 0, 0, 8
    return model, torch.randn(16, 64)


def mlp_in_int8():
    return torch.ao.quantization.quantize_dynamic(mlp()[0], {nn.Linear})


def mlp_ported():
    return mlp(gelu="tanh")[0]


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.1))  # it lacks `training=self.training`


def noisy():
    return nn.Sequential(nn.Linear(16, 16), Head(16, 4)), torch.randn(8, 16)


def language_model():
    """A Llama with random weights, and eight prompts."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=500, eos_token_id=None, **sizes))
    return model, {"input_ids": torch.randint(500, (8, 6))}
