"""A side's weights rest on the host, and are on its device only while a pass or an optimizer needs them.

So the device holds one set at a time, however many sides, controls and guided passes there are.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from divergence.sides.torch import internals, tensors

HOST = torch.device("cpu")


@cache
def has_plain_memory(device: torch.device) -> bool:
    """Whether its tensors are of the same kind as the host's. Those of a lazy device are not."""
    return internals.can_swap_data(torch.empty(0), torch.empty(0, device=device))


def can_rest(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the same tensor object can go between the host and that device."""
    return device != HOST and tensors.is_dense(tensor) and has_plain_memory(device)


def _swap(tensor: torch.Tensor, data: torch.Tensor) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is not None:
        tensor.grad = None
    tensor.data = data
    if gradient is not None:
        tensor.grad = gradient.to(data.device)


def move(held: Iterable[torch.Tensor], device: torch.device) -> None:
    """Move these tensors and their gradients. Each stays the object that an optimizer or a model holds."""
    for tensor in held:
        if tensor.device != device and can_rest(tensor, tensor.device if device == HOST else device):
            _swap(tensor, tensor.data.to(device))


@contextmanager
def on_device(held: Iterable[torch.Tensor], device: torch.device) -> Iterator[None]:
    """For tensors that are only read there. Their gradients come back to the host."""
    resting = [(tensor, tensor.data) for tensor in held if tensor.is_cpu and can_rest(tensor, device)]
    try:
        move((tensor for tensor, _ in resting), device)
        yield
    finally:
        for tensor, data in resting:
            _swap(tensor, data)


@contextmanager
def on_host(held: Iterable[torch.Tensor]) -> Iterator[None]:
    """Make room on the devices of these tensors for a while. They are only read meanwhile."""
    with ExitStack() as stack:
        for tensor in held:
            if can_rest(tensor, tensor.device):
                stack.callback(_way_back(tensor))
                move([tensor], HOST)
        yield


def _way_back(tensor: torch.Tensor) -> Callable[[], None]:
    """To the same memory if something else still shares that, as a `state_dict()` does."""
    device, storage = tensor.device, weakref.ref(tensor.untyped_storage())
    place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def go_back() -> None:
        if (shared := storage()) is None:
            move([tensor], device)
        else:
            _swap(tensor, torch.empty(0, dtype=tensor.dtype, device=device).set_(shared, *place))

    return go_back
