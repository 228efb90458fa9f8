"""Between torch tensors and stored arrays, keeping bits and strides."""

from __future__ import annotations

import ctypes
import sys
import warnings
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.utils import dlpack

from divergence.numerics.formats import DTYPES, RAW, Array
from divergence.sides.torch import internals
from divergence.sides.torch.distributed import is_dtensor, local, shard_of
from divergence.sides.torch.on_demand import made_real
from divergence.terms import Role
from divergence.trace.schema import Store, Stored

_MAX_PADDING = 1 << 28  # elements of a strided tensor's span that may belong to no element


def release_memory() -> None:
    """Have glibc return freed pages. A recording's small objects pin them, pass after pass."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that holds other tensors, as torchao's weights do, and not a device's own.

    A rank's piece of a distributed tensor is none: it is read as a plain tensor is.
    """
    return (
        hasattr(tensor, "__tensor_flatten__")
        and not tensor.is_nested
        and tensor.device.type != internals.plugin_device_name()
        and not internals.is_awaited(tensor)
        and (not is_dtensor(tensor) or is_wrapper(internals.local_piece(tensor)))
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether we may compute with it as with any tensor. With a DTensor, that could start a collective."""
    return (
        tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
        and not is_wrapper(tensor)
        and not is_dtensor(tensor)
    )


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether `to_array` can give its values."""
    if tensor.is_nested or tensor.is_meta or is_wrapper(tensor) or internals.is_transformed(tensor):
        return False
    return tensor.is_quantized or dtype_name(tensor.dtype) in DTYPES


def to_array(tensor: torch.Tensor) -> Array:
    """The tensor's values, or this rank's piece of them. They may share its memory."""
    plain = made_real(local(tensor)).detach()
    if not is_dense(plain):
        plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    plain = plain.cpu().resolve_conj().resolve_neg().contiguous()
    name = dtype_name(plain.dtype)
    plain = plain.view(getattr(torch, RAW[name])) if name in RAW else plain
    # NumPy would fix the size of the tensor's own storage for good, and FSDP frees weights by resizing it.
    return Array(name, dlpack.from_dlpack(dlpack.to_dlpack(plain)).numpy())


def from_array(array: Array) -> torch.Tensor:
    """A CPU tensor that shares the array's memory."""
    if array.data.flags.writeable:
        tensor = torch.from_numpy(array.data)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # nothing here writes to it
            tensor = torch.from_numpy(array.data)
    return tensor.view(getattr(torch, array.dtype)) if array.dtype in RAW else tensor


def with_layout(stored: Stored, tensor: torch.Tensor) -> Stored:
    if not is_dense(tensor):
        return replace(stored, shard=shard_of(tensor))
    strides = None if tensor.stride() == _contiguous_strides(stored.shape) else tuple(tensor.stride())
    offset = int(tensor.storage_offset())
    is_known = (stored.strides, stored.offset) == (strides, offset)
    return stored if is_known else replace(stored, strides=strides, offset=offset)


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides)) if shape else ()


def layout_of(tensor: torch.Tensor) -> Stored:
    """A tensor's description, without its values."""
    name = "float32" if tensor.is_quantized else dtype_name(tensor.dtype)
    return with_layout(Stored(name, tuple(local(tensor).shape)), tensor)


def save(store: Store, tensor: torch.Tensor, role: Role) -> Stored:
    return with_layout(store.put(to_array(tensor), role), tensor)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Change a tensor's values behind autograd's back. Its strides and aliases stay as they are."""
    if tensor.is_quantized:  # the values are rounded to its own grid
        tensor.copy_(torch.quantize_per_tensor(values, tensor.q_scale(), tensor.q_zero_point(), tensor.dtype))
        return
    target = tensor.data
    for dimension, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        if stride == 0 and size > 1:
            target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    target.copy_(values)


def laid_out(values: torch.Tensor, layout: Stored, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new tensor with these values, and the strides and offset of `layout`."""
    shape = tuple(values.shape)
    strides = layout.strides or _contiguous_strides(shape)
    span = layout.offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    plain = layout.strides is None and layout.offset == 0
    if plain or shape != layout.shape or not values.numel() or span > values.numel() + _MAX_PADDING:
        return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    tensor = torch.zeros(span, dtype=dtype, device=device).as_strided(shape, strides, layout.offset).detach()
    overwrite(tensor, values.to(dtype))
    return tensor


def like(array: Array, tensor: torch.Tensor) -> torch.Tensor:
    """The array's values with the tensor's dtype, device and strides."""
    values = from_array(array)
    if tensor.is_contiguous() and not tensor.storage_offset():
        return values.to(tensor.device, tensor.dtype)
    return laid_out(values, layout_of(tensor), tensor.dtype, tensor.device)


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return box[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None]:
        return None, None


def differentiable(anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor need a gradient without making it a leaf, which could not be changed in place.

    Autograd computes that gradient whenever it is asked for the leaf `anchor`'s.
    """
    return _Source.apply(anchor, [tensor])
