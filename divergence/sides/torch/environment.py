"""What this machine has. Nothing here may identify the machine or its user."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

import numpy as np
import torch

from divergence import __version__
from divergence.errors import DivergenceError, summary
from divergence.sides.torch import internals, settings
from divergence.spec import SideSpec
from divergence.trace.schema import SideInfo

VARIABLES = (
    "ATEN_CPU_CAPABILITY", "CUBLAS_WORKSPACE_CONFIG", "MKL_CBWR", "MKL_NUM_THREADS", "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS", "ONEDNN_DEFAULT_FPMATH_MODE", "ONEDNN_MAX_CPU_ISA", "PYTHONHASHSEED",
    "PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_CUDNN_SDPA_DEPRIORITIZED",
)  # fmt: skip


def present() -> list[str]:
    names = ["cpu"]
    for kind in ("cuda", "xpu"):
        names += [f"{kind}:{index}" for index in range(getattr(torch, kind).device_count())]
    if torch.backends.mps.is_available():
        names.append("mps")
    if (plugin := internals.plugin_device_name()) != "privateuseone":
        names.append(plugin)
    return names


def require(side: SideSpec) -> torch.device:
    """The side's device, once it is known to work."""
    try:
        device = torch.empty(1, device=side.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        device, reason = None, summary(error)
    if device is None or device.type == "meta":
        said = f" Torch says: {reason}" if device is None and side.device_type in ("cuda", "xpu") else ""
        raise DivergenceError(
            f"The device {side.device!r} cannot be used; this machine has: {', '.join(present())}. "
            "Choose among those (cpu,cpu+onednn=off compares two sets of CPU kernels), or run "
            "`divergence record` on the other machine and compare with --against." + said
        )
    if (isa := side.get("isa")) and isa != torch.backends.cpu.get_cpu_capability().lower().replace(
        "no avx", "default"
    ):
        raise DivergenceError(f"This processor or torch build has no {isa} kernels. Use isa=default.")
    for name in ("dtype", "autocast"):
        try:
            torch.empty(1, device=device, dtype=getattr(torch, side.get(name) or "float32"))
        except (RuntimeError, TypeError) as error:
            raise DivergenceError(f"{side} cannot run ({summary(error)}). Choose another {name}.") from None
    return device


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or "unknown"


def _libraries(model: torch.nn.Module) -> dict[str, str]:
    """The versions of the installed packages that define the model's layers."""
    packages = {
        kind.__module__.partition(".")[0] for layer in model.modules() for kind in type(layer).__mro__
    }
    modules = {name: sys.modules.get(name) for name in sorted(packages - {"torch", "divergence"})}
    installed = (
        name for name, module in modules.items() if "-packages" in str(getattr(module, "__file__", ""))
    )
    return {
        name: str(version)[:40]
        for name in installed
        if (version := getattr(modules[name], "__version__", None))
    }


def describe(side: SideSpec, dtype: str | None = None, model: torch.nn.Module | None = None) -> SideInfo:
    """The side's environment, with the settings that are in force right now."""
    environment = {
        "hardware": _processor(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "divergence": __version__,
        **(_libraries(model) if model is not None else {}),
    }
    if side.device_type in ("cuda", "xpu"):
        environment["processor"] = environment["hardware"]
        environment["hardware"] = getattr(torch, side.device_type).get_device_name(side.device)
    if side.device_type == "cuda":
        environment["capability"] = ".".join(map(str, torch.cuda.get_device_capability(side.device)))
        environment["cuda"] = str(torch.version.cuda or torch.version.hip)
        environment["cudnn"] = str(torch.backends.cudnn.version())
    environment.update({name: os.environ[name][:40] for name in VARIABLES if name in os.environ})
    # The interpreter's path says nothing about the numbers, and often holds a user name.
    public = (
        side.changed("python", f"torch-{torch.__version__}".partition("+")[0]) if side.get("python") else side
    )
    return SideInfo(str(public), environment, settings.effective(side), dtype)
