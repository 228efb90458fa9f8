"""Recognises the layers that torch.ao and torchao have quantised, and imitates a bit width on floats."""

from __future__ import annotations

import re

import torch
from torch import nn

from divergence.sides.torch import tensors
from divergence.trace.schema import Quantisation

_FLOAT8_BITS = 5  # three bits of mantissa lose about as much as an even grid of five
_INPUT_BITS = 7  # x86 gives up one bit of the range


def is_packed(module: nn.Module) -> bool:
    """Whether it is one of torch.ao's, whose weights no parameter holds."""
    where = type(module).__module__
    return where.startswith("torch.ao.nn") and ".quantized" in where


def has_subclass_weights(layer: nn.Module) -> bool:
    return any(map(tensors.is_wrapper, layer.parameters(recurse=False)))


def quantisation_of(layer: nn.Module) -> Quantisation | None:
    if is_packed(layer) and not isinstance(layer, nn.Sequential) and type(layer).__name__ != "DeQuantize":
        packed = getattr(layer, "_packed_params", None)
        name, bits = _format(str(getattr(packed, "dtype", getattr(layer, "dtype", "int8"))))
        if ".dynamic" in type(layer).__module__:
            return Quantisation("dynamic", name, bits, _INPUT_BITS if bits == 8 else None)
        return Quantisation("static", name, bits, _INPUT_BITS)
    for weight in filter(tensors.is_wrapper, layer.parameters(recurse=False)):
        if type(weight).__module__.startswith("torchao"):
            held = [getattr(weight, name, None) for name in ("target_dtype", "qdata", "tensor_impl")]
            name, bits = _format(
                " ".join([type(weight).__name__, *(str(getattr(h, "dtype", h)) for h in held)])
            )
            of_inputs = any(
                value for key, value in vars(weight).items() if re.match("act(_quant_kw|iv)", key)
            )
            of_inputs |= "Activation" in type(weight).__name__
            input_bits = _FLOAT8_BITS if "Float8" in type(weight).__name__ else _INPUT_BITS
            return Quantisation("torchao", name, bits, input_bits if of_inputs else None)
    return None


def _format(words: str) -> tuple[str, int]:
    if "float8" in words.lower():
        return "float8", _FLOAT8_BITS
    if "float16" in words:
        return "float16", 11
    bits = min(map(int, re.findall(r"(?i)(?:int|nf)([1-8])(?!\d)", words)), default=8)
    return f"int{bits}", bits


def on_a_grid(tensor: torch.Tensor, bits: int, is_weight: bool) -> torch.Tensor:
    """Rounded as the coarsest usual scheme would: one scale in all, or one for each row below 8 bits."""
    if not tensor.is_floating_point() or not tensor.numel() or (is_weight and tensor.dim() < 2):
        return tensor
    rows = tensor.reshape(len(tensor) if is_weight and bits < 8 else 1, -1)
    step = (2 * rows.abs().amax(1, keepdim=True) / (2**bits - 1)).clamp_min(torch.finfo(tensor.dtype).tiny)
    return ((rows / step).round() * step).reshape(tensor.shape)
