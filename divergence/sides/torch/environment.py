"""The devices that torch has here, and a torch side in words."""

from __future__ import annotations

import sys

import torch

from divergence.errors import DivergenceError, summary
from divergence.sides import host
from divergence.sides.torch import configurations, internals, settings
from divergence.sides.torch.language import library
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
        raise host.no_such_device(
            side, present(), "cpu,cpu+onednn=off compares two sets of CPU kernels", said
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


def versions(side: SideSpec) -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    if side.device_type == "cuda":
        found["capability"] = ".".join(map(str, torch.cuda.get_device_capability(side.device)))
        found["cuda"] = str(torch.version.cuda or torch.version.hip)
        found["cudnn"] = str(torch.backends.cudnn.version())
    return found


def card(side: SideSpec) -> str | None:
    name_of = getattr(getattr(torch, side.device_type, None), "get_device_name", None)
    return str(name_of(side.device)) if name_of else None


def describe(side: SideSpec, dtype: str | None = None, model: torch.nn.Module | None = None) -> SideInfo:
    """The side's environment, with the settings that are in force right now."""
    libraries = {**versions(side), **(_libraries(model) if model is not None else {})}
    environment = host.environment(libraries, VARIABLES, card(side))
    in_force = settings.effective(side)
    if model is not None and (attention := library.attention_of(dict(model.named_modules()))):
        in_force["attention"] = attention
    spec = host.public_spec(side, "torch", torch.__version__)
    configuration = configurations.of_model(model) if model is not None else {}
    return SideInfo(spec, environment, in_force, dtype, configuration=configuration)
