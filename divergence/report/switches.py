"""A side's settings as the lines of Python that have the same effect in the user's own program."""

from __future__ import annotations

from divergence.errors import DivergenceError
from divergence.spec import SideSpec

_FLAGS = {
    "cudnn": "torch.backends.cudnn.enabled = {}",
    "benchmark": "torch.backends.cudnn.benchmark = {}",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic = {}",
    "onednn": "torch.backends.mkldnn.enabled = {}",
    "deterministic": "torch.use_deterministic_algorithms({})",
    "fastpath": "torch.backends.mha.set_fastpath_enabled({})",
}
_ATTENTION = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
_VARIABLES = {"hashseed": "PYTHONHASHSEED", "isa": "ATEN_CPU_CAPABILITY"}


def python_lines(switch: str, device_type: str) -> list[str]:
    """The lines for `tf32=off`, or for several settings joined by `+`.

    They need `torch`; those for dtype, layout and autocast also need `model` and its input `x`. A
    setting that must precede Python's start is a comment. What is no valid setting gives no lines, so
    a stranger's result cannot put code of its own in front of the user.
    """
    try:
        side = SideSpec.parse(f"{device_type}+{switch}")
    except DivergenceError:
        return []
    return [line for name, value in side.settings for line in _lines(name, value, side.device_type)]


def _lines(name: str, value: str, device_type: str) -> list[str]:
    if name in _FLAGS:
        return [_FLAGS[name].format(value == "on")]
    if name in _VARIABLES:
        return [f"# Start Python with {_VARIABLES[name]}={value} in its environment."]
    if name == "tf32":
        return [] if value == "emulate" else _tf32(value == "on", device_type)
    if name == "sdpa":  # despite their address, these flags govern every device
        return [f"torch.backends.cuda.enable_{flag}_sdp({key == value})" for key, flag in _ATTENTION.items()]
    if name == "threads":
        return [f"torch.set_num_threads({value})"]
    if name == "dtype":
        return [f"model.to(torch.{value})", f"x = x.to(torch.{value})  # each floating-point input"]
    if name == "autocast":
        return [f'model.forward = torch.autocast("{device_type}", torch.{value})(model.forward)']
    if name == "layout" and value == "contiguous":
        return ["model.to(memory_format=torch.contiguous_format)", "x = x.contiguous()  # the layer's input"]
    if name == "layout":
        return ["model.to(memory_format=torch.channels_last)", "x = x.to(memory_format=torch.channels_last)"]
    return []


def _tf32(on: bool, device_type: str) -> list[str]:
    # Old-style flags first, then per-op ones. With only the old, a global "tf32" still applies; with only
    # the new, reading an old flag raises. Torch 2.11 does not pass a backend's value down to its ops.
    backend = "cudnn" if device_type == "cuda" else "mkldnn"
    precision = "tf32" if on else "ieee"
    return [
        f'torch.set_float32_matmul_precision("{"high" if on else "highest"}")',
        *([f"torch.backends.cudnn.allow_tf32 = {on}"] if backend == "cudnn" else []),
        *(f'torch.backends.{backend}.{op}.fp32_precision = "{precision}"' for op in ("conv", "rnn")),
    ]
