"""Applies a side's numeric settings, and puts everything back afterwards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from divergence.sides import generators
from divergence.sides.torch import internals
from divergence.spec import SETTINGS, SideSpec

NAMES = tuple(name for name in SETTINGS if name not in ("backend", "optimise", "int8", "provider"))
_backends: Any = torch.backends
_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(holder: Any, name: str) -> _Flag:
    return lambda: getattr(holder, name), lambda value: setattr(holder, name, value)


def _precision(backend: str, op: str) -> _Flag:
    def write(value: str) -> None:
        # torch reads out the inherited value, so one that can be inherited is left to follow its parent.
        internals.set_precision(backend, op, "none")
        if internals.precision(backend, op) != value:
            internals.set_precision(backend, op, value)

    return lambda: internals.precision(backend, op), write


def _attention(name: str) -> _Flag:
    return getattr(_backends.cuda, f"{name}_sdp_enabled"), getattr(_backends.cuda, f"enable_{name}_sdp")


_SDPA = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
_PRECISIONS = {
    "cudnn.conv": ("cuda", "conv"), "cudnn.rnn": ("cuda", "rnn"), "cuda.matmul": ("cuda", "matmul"),
    **{f"mkldnn.{op}": ("mkldnn", op) for op in ("conv", "rnn", "matmul")},
}  # fmt: skip
_REDUCTIONS = [
    f"allow_{name}"
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
]
# In the order of writing: the per-op precisions inherit from a back end's, and old-style flags write them.
_FLAGS: dict[str, _Flag] = {
    **{f"{backend} precision": _precision(backend, "all") for backend in ("generic", "cuda", "mkldnn")},
    "cudnn.allow_tf32": _attribute(_backends.cudnn, "allow_tf32"),
    "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{f"{name}.fp32_precision": _precision(*place) for name, place in _PRECISIONS.items()},
    **{f"cuda.matmul.{name}": _attribute(_backends.cuda.matmul, name) for name in _REDUCTIONS},
    "cudnn.enabled": _attribute(_backends.cudnn, "enabled"),
    "cudnn.benchmark": _attribute(_backends.cudnn, "benchmark"),
    "cudnn.deterministic": _attribute(_backends.cudnn, "deterministic"),
    "mkldnn.enabled": _attribute(_backends.mkldnn, "enabled"),
    "mkldnn.deterministic": _attribute(_backends.mkldnn, "deterministic"),
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (torch.get_deterministic_debug_mode, internals.set_deterministic),
    "fastpath": (_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    **{f"sdpa.{name}": _attention(kernel) for name, kernel in _SDPA.items()},
}
_SWITCHES = {
    "cudnn": "cudnn.enabled", "benchmark": "cudnn.benchmark", "cudnn_deterministic": "cudnn.deterministic",
    "onednn": "mkldnn.enabled", "fastpath": "fastpath",
}  # fmt: skip


def read_flags() -> dict[str, Any]:
    flags = {}
    for name, (read, _) in _FLAGS.items():
        with suppress(RuntimeError):  # an old-style flag cannot be read once new-style ones contradict it
            flags[name] = read()
    return flags


def _write_flags(flags: dict[str, Any]) -> None:
    for name, (read, write) in _FLAGS.items():
        if name in flags:
            with suppress(RuntimeError):
                if read() == flags[name]:
                    continue
            write(flags[name])


def _wanted(side: SideSpec) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, value in side.settings:
        if name in _SWITCHES:
            flags[_SWITCHES[name]] = value == "on"
        elif name == "deterministic":
            flags[name] = 2 * (value == "on")
        elif name == "threads":
            flags[name] = int(value)
        elif name == "sdpa":
            flags.update({f"sdpa.{kernel}": kernel == value for kernel in _SDPA})
        elif name == "tf32":
            on = value == "on"
            flags.update({f"{op}.fp32_precision": "tf32" if on else "ieee" for op in _PRECISIONS})
            flags.update({"cudnn.allow_tf32": on, "float32_matmul_precision": "high" if on else "highest"})
    if side.get("tf32") == "emulate":
        flags.setdefault("fastpath", False)  # the fused layers would hide their matmuls
    return flags


@contextmanager
def applied(side: SideSpec, base: dict[str, Any] | None = None) -> Iterator[None]:
    """Run with the side's flags on top of `base`. What the model itself sets is undone too."""
    before = read_flags()
    with internals.flags_unfrozen():
        try:
            _write_flags({**(base or {}), **_wanted(side)})
            yield
        finally:
            _write_flags(before)


def _card_has_tf32(device: str) -> bool:
    """The flags do nothing before Ampere, or where the driver's variable overrules them."""
    is_old = torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
    return not is_old and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def effective(side: SideSpec) -> dict[str, str]:
    """The settings in force right now, in a side's own words, then the raw precision flags."""
    flags = read_flags()
    family = "cud" if side.device_type == "cuda" else "mkldnn"
    precisions = {name: value for name, value in flags.items() if name.endswith("fp32_precision")}
    reduced = any(value in ("tf32", "bf16") for name, value in precisions.items() if name.startswith(family))
    reduced &= side.device_type != "cuda" or _card_has_tf32(side.device)
    kernels = [kernel for kernel in _SDPA if flags[f"sdpa.{kernel}"]]
    return {
        "tf32": "emulate" if side.get("tf32") == "emulate" else "on" if reduced else "off",
        **{name: "on" if flags[flag] else "off" for name, flag in _SWITCHES.items()},
        "deterministic": ("off", "warn", "on")[flags["deterministic"]],
        "sdpa": "any" if len(kernels) == len(_SDPA) else ",".join(kernels),
        "threads": str(flags["threads"]),
        **{name: side.get(name) or "as given" for name in ("dtype", "layout")},
        "autocast": side.get("autocast") or "off",
        "isa": _backends.cpu.get_cpu_capability().lower(),
        **precisions,
        **{f"cuda.matmul.{name}": str(flags[f"cuda.matmul.{name}"]) for name in _REDUCTIONS},
    }


def outside_inference_mode() -> AbstractContextManager[Any]:
    return torch.inference_mode(False)


def autocast(device_type: str, dtype: str | None) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, dtype=getattr(torch, dtype)) if dtype else nullcontext()


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Reseed the global generators, the device's too, and restore them afterwards."""
    with ExitStack() as stack:
        stack.enter_context(generators.seeded(seed, torch))
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state") and hasattr(backend, "set_rng_state"):
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if hasattr(backend, "manual_seed"):  # for this device alone
            with backend.device(device) if hasattr(backend, "device") else nullcontext():
                backend.manual_seed(seed)
        elif device.type != "cpu":  # a plug-in may have hooked this
            torch.manual_seed(seed)
        yield
