"""torch as a `Backend`. Its settings are those of a torch side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import torch

from divergence.numerics.formats import Array
from divergence.sides.keras.backends import Ends, Tensor
from divergence.sides.torch import environment, internals, settings, tensors
from divergence.sides.torch import switches as torch_switches
from divergence.spec import SideSpec, Switches

NAME = "torch"
SETTINGS = (
    "tf32",
    "cudnn",
    "benchmark",
    "deterministic",
    "cudnn_deterministic",
    "onednn",
    "sdpa",
    "threads",
    "isa",
)
AT_START = ()
VARIABLES = environment.VARIABLES

versions, card, devices, effective = (
    environment.versions,
    environment.card,
    environment.present,
    settings.effective,
)
version = internals.version


def device_of(held: Any) -> str:
    return str(held.device)


@contextmanager
def applied(side: SideSpec) -> Iterator[None]:
    with (
        settings.applied(side),
        settings.outside_inference_mode(),
        settings.seeded(torch.device(side.device), 0),
        keras.device(side.device),
    ):
        yield


def shielded() -> AbstractContextManager[None]:
    return nullcontext()  # `applied` puts its generators back


def switches(side: SideSpec) -> Switches:
    return torch_switches.of_kernels(side, effective(side))


def steadying_switches(side: SideSpec) -> Switches:
    return torch_switches.steadying(side, effective(side))


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and tensors.is_dense(value)


def is_concrete(tensor: Tensor) -> bool:
    return tensors.is_readable(tensor) and not torch.compiler.is_compiling()


def to_array(tensor: Tensor) -> Array:
    return tensors.to_array(tensor).copy()


def from_array(array: Array) -> Tensor:
    return keras.ops.convert_to_tensor(tensors.from_array(array).clone(), array.dtype)


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach()


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, values: list[Tensor], on_gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_gradient = on_gradient
        return torch.empty_like(tensor).copy_(values[0])  # with its strides, which choose among kernels

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        if (gradient := gradients[0]) is None:
            return None, None, None
        return ctx.on_gradient(gradient).to(gradient.device), None, None  # this may be autograd's thread


def tap(tensor: Tensor, values: Tensor | None, on_gradient: Callable[[Tensor], Tensor]) -> Tensor:
    return _Tap.apply(tensor, [tensor if values is None else values], on_gradient)


def gradients(function: Callable[[list[Tensor]], Ends], leaves: list[Tensor]) -> list[Tensor | None]:
    with torch.enable_grad():
        # Copies, since a layer may write to what it is given, and a leaf refuses that.
        given = [leaf.requires_grad_().clone() for leaf in leaves]
        ends = [(tensor, gradient) for tensor, gradient in function(given) if tensor.requires_grad]
    if not ends or not leaves:
        return [None] * len(leaves)
    outputs, seeds = zip(*ends)
    return list(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))


def without_gradients() -> AbstractContextManager[Any]:
    return torch.no_grad()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function  # a side's compile= is XLA, which this back end does not have


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def eagerly() -> AbstractContextManager[Any]:
    return nullcontext()
