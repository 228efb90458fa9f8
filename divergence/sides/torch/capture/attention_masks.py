"""Reads a batch's padding from the `attention_mask` that a layer is given."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from divergence.numerics.padding import Padding
from divergence.sides.torch import tensors
from divergence.sides.torch.capture.sources import parameter_names
from divergence.sides.torch.trees import Batch

_NAME = "attention_mask"


def real_positions(layer: nn.Module, batch: Batch) -> np.ndarray | None:
    """For each row and position of the mask, if there is one, whether it is no padding."""
    args, kwargs = batch
    may_be_given = any(isinstance(value, torch.Tensor) and not tensors.is_float(value) for value in args)
    mask = kwargs.get(_NAME, dict(zip(parameter_names(layer), args)).get(_NAME) if may_be_given else None)
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or tensors.is_float(mask) or not mask.numel():
        return None
    if not (tensors.is_dense(mask) and tensors.is_readable(mask)):
        return None
    return tensors.to_array(mask).values().astype(bool)


def padding_of(layer: nn.Module, batch: Batch) -> Padding | None:
    if (mask := real_positions(layer, batch)) is None:
        return None
    # Shapes could not tell a decoder's positions from the encoder's, whose mask this is.
    decoded = (value for name, value in batch[1].items() if name.startswith("decoder_") or name == "labels")
    has_decoder = getattr(getattr(layer, "config", None), "is_encoder_decoder", False)
    if has_decoder and any(getattr(value, "shape", ())[:2] == mask.shape for value in decoded):
        return Padding(mask.shape[1], ())
    return Padding.of_mask(mask)


def without_leading_pads(gradient: torch.Tensor, padding: Padding | None) -> torch.Tensor:
    """A position before a row's first token attends to nothing, so no gradient may start from there."""
    if padding is None or not any(start for start, _ in padding.spans):
        return gradient
    padded = padding.padded(tuple(gradient.shape))
    return gradient if padded is None else gradient.masked_fill(torch.from_numpy(padded), 0)
