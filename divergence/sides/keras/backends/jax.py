"""JAX as a `Backend`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.custom_derivatives import SymbolicZero

from divergence.numerics.formats import Array
from divergence.sides.keras.backends import Ends, Tensor
from divergence.spec import SideSpec, Switches

NAME = "jax"
SETTINGS = ("compile", "tf32", "cudnn", "deterministic")
AT_START = ("deterministic",)
VARIABLES = ("JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64", "NVIDIA_TF32_OVERRIDE", "PYTHONHASHSEED")


def _cards() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


def _device(side: SideSpec) -> Any:
    return _cards()[side.device_index] if side.device_type == "cuda" else jax.local_devices(backend="cpu")[0]


def versions(side: SideSpec) -> dict[str, str]:
    found = {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
    return {**found, "capability": _device(side).compute_capability} if side.device_type == "cuda" else found


def devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(len(_cards())))]


def card(side: SideSpec) -> str | None:
    return _device(side).device_kind if side.device_type == "cuda" else None


def device_of(held: Any) -> str:
    device = min(held.devices(), key=lambda device: device.id)
    return f"cuda:{_cards().index(device)}" if device.platform == "gpu" else "cpu"


@contextmanager
def applied(side: SideSpec) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(jax.config.update, "jax_default_matmul_precision", _precision())
        if tf32 := side.get("tf32"):
            jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 == "on" else "highest")
        if side.get("dtype") == "float64":
            stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.default_device(_device(side)))
        yield


def shielded() -> AbstractContextManager[None]:
    return nullcontext()


def _precision() -> str | None:
    return jax.config.jax_default_matmul_precision


def effective(side: SideSpec) -> dict[str, str]:
    has_tf32 = side.device_type == "cuda" and float(_device(side).compute_capability) >= 8
    has_tf32 &= os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return {
        "tf32": "on" if has_tf32 and _precision() not in ("highest", "float32") else "off",
        "deterministic": "on"
        if "xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")
        else "off",
    }


def switches(side: SideSpec) -> Switches:
    return (("cudnn", "off"),) if side.device_type == "cuda" else ()


def steadying_switches(side: SideSpec) -> Switches:
    return (("deterministic", "on"), ("cudnn", "off")) if side.device_type == "cuda" else ()


def is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array)


def is_concrete(tensor: Tensor) -> bool:
    # In a traced function, even what is made from constants is a tracer.
    return not isinstance(detached(tensor), jax.core.Tracer)


def version(tensor: Tensor) -> int:
    return 0


def to_array(tensor: Tensor) -> Array:
    return Array.of(np.array(detached(tensor)))  # a copy, because a training step reuses its buffers


def from_array(array: Array) -> Tensor:
    return jax.numpy.array(array.data.view(jax.numpy.dtype(array.dtype)))


def detached(tensor: Tensor) -> Tensor:
    return jax.lax.stop_gradient(tensor)


def tap(tensor: Tensor, values: Tensor | None, on_gradient: Callable[[Tensor], Tensor]) -> Tensor:
    result = jax.numpy.array(detached(tensor)) if values is None else values

    def backward(_: None, gradient: Tensor) -> tuple[Tensor | None]:
        return (None if isinstance(gradient, SymbolicZero) else on_gradient(gradient),)

    identity: Any = jax.custom_vjp(lambda _: result)
    identity.defvjp(lambda _: (result, None), backward, symbolic_zeros=True)
    return identity(tensor)


def gradients(function: Callable[[list[Tensor]], Ends], leaves: list[Tensor]) -> list[Tensor | None]:
    seeds: list[Tensor] = []

    def outputs(given: list[Tensor]) -> list[Tensor]:
        ends = function(given)
        seeds.extend(detached(gradient) for _, gradient in ends)
        return [tensor for tensor, _ in ends]

    return jax.vjp(outputs, leaves)[1](seeds)[0]


def without_gradients() -> AbstractContextManager[Any]:
    return nullcontext()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def eagerly() -> AbstractContextManager[Any]:
    return jax.ensure_compile_time_eval()
