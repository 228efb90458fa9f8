"""TensorFlow as a `Backend`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from divergence.numerics.formats import Array
from divergence.sides.keras import tensorflow_state
from divergence.sides.keras.backends import Ends, Tensor
from divergence.spec import SideSpec, Switches

NAME = "tensorflow"
SETTINGS = ("compile", "tf32", "cudnn", "deterministic", "onednn", "threads", "isa")
AT_START = ("deterministic", "onednn", "threads")  # its cached kernels keep what they were made with
VARIABLES = (
    "NVIDIA_TF32_OVERRIDE", "ONEDNN_MAX_CPU_ISA", "PYTHONHASHSEED", "TF_CUDNN_DETERMINISTIC",
    "TF_DETERMINISTIC_OPS", "TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTRAOP_THREADS",
)  # fmt: skip
_flags = tf.config.experimental


def versions(side: SideSpec) -> dict[str, str]:
    found, build = {"tensorflow": tf.__version__}, tf.sysconfig.get_build_info()
    if side.device_type == "cuda":
        found["capability"] = ".".join(map(str, _details(side).get("compute_capability", ())))
        found.update(cuda=str(build.get("cuda_version")), cudnn=str(build.get("cudnn_version")))
    return found


def devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(len(tf.config.get_visible_devices("GPU"))))]


def _details(side: SideSpec) -> dict[str, Any]:
    return _flags.get_device_details(tf.config.get_visible_devices("GPU")[side.device_index])


def card(side: SideSpec) -> str | None:
    return _details(side).get("device_name", "unknown") if side.device_type == "cuda" else None


def device_of(held: Any) -> str:
    place = tf.DeviceSpec.from_string(held.device)
    return f"cuda:{place.device_index}" if place.device_type == "GPU" else "cpu"


@contextmanager
def applied(side: SideSpec) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_flags.enable_tensor_float_32_execution, _flags.tensor_float_32_execution_enabled())
        stack.callback(tf.get_logger().setLevel, tf.get_logger().level)
        tf.get_logger().setLevel("ERROR")  # it warns that functions are traced again, as ours must be
        if tf32 := side.get("tf32"):
            _flags.enable_tensor_float_32_execution(tf32 == "on")
        if side.get("deterministic") == "on":
            _flags.enable_op_determinism()  # for good: such a side has a process of its own
        stack.enter_context(tf.device(f"GPU:{side.device_index}" if side.device_type == "cuda" else "CPU:0"))
        yield


@contextmanager
def shielded() -> Iterator[None]:
    with tensorflow_state.own_op_seeds(), tensorflow_state.writes_undone():
        yield


def effective(side: SideSpec) -> dict[str, str]:
    from tensorflow.python.framework.config import is_op_determinism_enabled
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    has_tf32 = side.device_type == "cuda" and _details(side).get("compute_capability", (0, 0)) >= (8, 0)
    has_tf32 &= os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    on = {
        "tf32": has_tf32 and _flags.tensor_float_32_execution_enabled(),
        "deterministic": is_op_determinism_enabled(),
        "onednn": IsMklEnabled(),
    }
    threads = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get(
        "TF_NUM_INTRAOP_THREADS"
    )
    return {**{name: "on" if flag else "off" for name, flag in on.items()}, "threads": str(threads or "all")}


def switches(side: SideSpec) -> Switches:
    return (("cudnn", "off"),) if side.device_type == "cuda" else ()


def steadying_switches(side: SideSpec) -> Switches:
    others = (("cudnn", "off"),) if side.device_type == "cuda" else (("threads", "1"), ("onednn", "off"))
    return ("deterministic", "on"), *others


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def is_concrete(tensor: Tensor) -> bool:
    return tf.executing_eagerly() and not tf.is_symbolic_tensor(tensor)


def version(tensor: Tensor) -> int:
    return 0


def to_array(tensor: Tensor) -> Array:
    return Array.of(np.asarray(tf.convert_to_tensor(tensor).numpy()))  # a gradient may be IndexedSlices


def from_array(array: Array) -> Tensor:
    return tf.identity(tf.constant(array.data.view(tf.as_dtype(array.dtype).as_numpy_dtype)))


def detached(tensor: Tensor) -> Tensor:
    return tf.stop_gradient(tensor)


def tap(tensor: Tensor, values: Tensor | None, on_gradient: Callable[[Tensor], Tensor]) -> Tensor:
    @tf.custom_gradient
    def identity(given: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return tf.identity(given if values is None else values), on_gradient

    return identity(tensor)


def gradients(function: Callable[[list[Tensor]], Ends], leaves: list[Tensor]) -> list[Tensor | None]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(leaves)
        ends = [(tf.identity(tensor), gradient) for tensor, gradient in function(leaves)]
    if not ends or not leaves:
        return [None] * len(leaves)
    return tape.gradient([tensor for tensor, _ in ends], leaves, [gradient for _, gradient in ends])


def without_gradients() -> AbstractContextManager[Any]:
    return nullcontext()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Backward, the forward pass is compiled in again, because a loop's saved values cannot leave XLA."""

    def run(*arguments: Any) -> Any:
        traced = tf.function(function, jit_compile=True)  # once, for both directions
        structure: list[Any] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            structure[:] = [traced(*tf.nest.pack_sequence_as(arguments, list(tensors)))]
            return tf.nest.flatten(structure[0])

        def backward(tensors: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([tensor for tensor in tensors if tensor.dtype.is_floating])
                ends = [end for end in zip(flat(*tensors), seeds) if end[0].dtype.is_floating]
            found = tape.gradient([result for result, _ in ends], tensors, [seed for _, seed in ends])
            return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in found]

        @tf.custom_gradient
        def both(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
            given = list(map(detached, tensors))
            return _xla(flat)(*given), lambda *seeds: _xla(backward)(given, list(seeds))

        results = both(*tf.nest.flatten(arguments))
        return tf.nest.pack_sequence_as(structure[0], tf.nest.flatten(results))

    return run


def _xla(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(untraced(function), jit_compile=True)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.autograph.experimental.do_not_convert(function)


def eagerly() -> AbstractContextManager[Any]:
    return tf.init_scope()
