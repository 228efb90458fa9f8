"""A setting in the words of Keras and its back ends. The lines need `model`."""

from __future__ import annotations

_TENSORFLOW = "import tensorflow as tf"
# A model that has already run keeps the functions that it traced.
_TRACE_AGAIN = "model.predict_function = model.test_function = model.train_function = None"
_WIDEN = """\
def widen(name):
    layer = model
    for part in filter(None, name.split(".")):
        layer = next(l for l in layer._flatten_layers(include_self=False, recursive=False) if l.name == part)
    for inner in layer._flatten_layers():
        if hasattr(inner, "_set_dtype_policy"):  # Keras 2
            inner._set_dtype_policy("{dtype}")
        else:
            inner.dtype_policy = "{dtype}"
"""


def widening(dtype: str) -> list[str]:
    """Defines `widen(name)`. The next layer casts its result back by itself."""
    return [_TRACE_AGAIN, *_WIDEN.format(dtype=dtype).splitlines()]


def of_setting(name: str, value: str, backend: str) -> list[str]:
    on = value == "on"
    if name == "compile":
        return [f"model.jit_compile = {on}  # or pass jit_compile={on} to model.compile()", _TRACE_AGAIN]
    if name == "cudnn" and not on:
        return [
            "for layer in model._flatten_layers():",
            '    if hasattr(layer, "use_cudnn"):',
            "        layer.use_cudnn = False",
            '    if hasattr(layer, "_could_use_gpu_kernel"):  # Keras 2',
            "        layer._could_use_gpu_kernel = False",
            _TRACE_AGAIN,
        ]
    return _of_tensorflow(name, value) if backend == "tensorflow" else _of_jax(name, value)


def _of_tensorflow(name: str, value: str) -> list[str]:
    if name == "tf32":
        return [_TENSORFLOW, f"tf.config.experimental.enable_tensor_float_32_execution({value == 'on'})"]
    if (name, value) == ("deterministic", "on"):
        return [_TENSORFLOW, "tf.config.experimental.enable_op_determinism()  # before the model first runs"]
    if name == "onednn":
        return [f"# Start Python with TF_ENABLE_ONEDNN_OPTS={int(value == 'on')} in its environment."]
    if name == "threads":
        variables = f"TF_NUM_INTRAOP_THREADS={value} and TF_NUM_INTEROP_THREADS={value}"
        return [f"# Start Python with {variables} in its environment."]
    return []


def _of_jax(name: str, value: str) -> list[str]:
    if name == "tf32":
        precision = "tensorfloat32" if value == "on" else "highest"
        return ["import jax", f'jax.config.update("jax_default_matmul_precision", "{precision}")']
    if (name, value) == ("deterministic", "on"):
        return ["# Start Python with XLA_FLAGS=--xla_gpu_deterministic_ops=true in its environment."]
    return []
