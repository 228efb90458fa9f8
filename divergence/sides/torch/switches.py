"""The settings that are worth trying on a torch side. The cheapest to live with come first."""

from __future__ import annotations

from divergence.numerics.formats import wider_than
from divergence.spec import SideSpec, Switches
from divergence.trace.schema import Call

_OTHER = {"on": "off", "off": "on", "warn": "on"}


def of_kernels(side: SideSpec, now: dict[str, str]) -> Switches:
    library = {"cuda": ["cudnn"], "cpu": ["onednn"]}.get(side.device_type, [])
    found = [(name, _OTHER[now[name]]) for name in (*library, "deterministic")]
    return (*found, ("threads", "1")) if side.device_type == "cpu" and now["threads"] != "1" else tuple(found)


def for_call(side: SideSpec, now: dict[str, str], call: Call) -> Switches:
    """Those that could have a bearing on this call."""
    ops, found = " ".join(call.ops), []
    if "transformer" in ops or "multi_head" in ops:
        found.append(("fastpath", "off"))
    if "scaled_dot_product" in ops:
        found.append(("sdpa", "math"))
    found += [("layout", "contiguous"), *of_kernels(side, now)]
    return (*found, ("dtype", wider)) if (wider := wider_than(call.dtype)) else tuple(found)


def steadying(side: SideSpec, now: dict[str, str]) -> Switches:
    """Those that may make a side repeat exactly."""
    found = [("benchmark", "off"), ("cudnn_deterministic", "on")] if side.device_type == "cuda" else []
    found += [("deterministic", "on"), ("sdpa", "math")]
    if side.device_type == "cpu":
        found += [("threads", "1"), ("onednn", _OTHER[now["onednn"]])]
    return (*found, ("cudnn", "off")) if side.device_type == "cuda" else tuple(found)
