"""Sessions of ONNX Runtime for a side. No library of custom ops is ever loaded."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime

from divergence.errors import DivergenceError
from divergence.numerics.formats import Array
from divergence.sides import host
from divergence.spec import SideSpec

SETTINGS = ("provider", "optimise", "int8", "threads", "tf32", "hashseed", "python")
_PROVIDERS = {"cpu": "CPU", "cuda": "CUDA", "mps": "CoreML"}
_LEVELS = {"off": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_SUFFIX = "ExecutionProvider"


def provider(side: SideSpec) -> str:
    """By its full name. It must be one that this build has."""
    known = {name.removesuffix(_SUFFIX).lower(): name for name in onnxruntime.get_available_providers()}
    known.pop("azure", None)  # it calls a service
    asked = (side.get("provider") or _PROVIDERS.get(side.device_type, "")).removesuffix(_SUFFIX).lower()
    if asked in known:
        return known[asked]
    if side.get("provider"):
        raise DivergenceError(f"This ONNX Runtime has no provider {asked!r}. Use one of: {', '.join(known)}.")
    present = [device for device, name in _PROVIDERS.items() if name.lower() in known]
    raise host.no_such_device(side, present, "cpu+optimise=off,cpu compares ONNX Runtime's optimisations")


def level(side: SideSpec) -> str:
    """ONNX Runtime makes its int8 products exact by rewriting the graph, which it does from `extended` on."""
    asked = side.get("optimise") or "all"
    return "extended" if side.get("int8") == "exact" and asked in ("off", "basic") else asked


def levels_below(side: SideSpec) -> list[str]:
    """The highest first."""
    names = list(_LEVELS)
    return names[: names.index(level(side))][::-1]


def session(model: bytes | str, side: SideSpec, optimise: str, is_whole: bool = True) -> Any:
    options, name = onnxruntime.SessionOptions(), provider(side)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{_LEVELS[optimise]}")
    options.log_severity_level = 4  # its errors are raised too
    # A session for each node would otherwise bring a pool of threads and an arena of its own.
    options.intra_op_num_threads = int(side.get("threads") or not is_whole)
    options.enable_cpu_mem_arena = is_whole
    if side.get("int8") == "exact":
        options.add_session_config_entry("session.x64quantprecision", "1")
    own = {"device_id": side.device_index, "use_tf32": int(side.get("tf32") != "off")}
    made = onnxruntime.InferenceSession(model, options, [(name, own if name.startswith("CUDA") else {})])
    if made.get_providers()[0] != name:  # it falls back to the CPU without a word
        raise DivergenceError(
            f"ONNX Runtime could not start {name}. Check its libraries, or choose another side."
        )
    made.disable_fallback()
    return made


def only_output(model: Any, inputs: dict[str, Any], side: SideSpec, optimise: str) -> Array:
    """Run a model that has one output, on those of `inputs` that it takes."""
    given = {value.name: inputs[value.name] for value in model.graph.input if value.name in inputs}
    (result,) = session(model.SerializeToString(), side, optimise).run(None, given)
    return Array.of(np.asarray(result))
