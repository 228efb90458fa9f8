"""This machine, as every side describes it. Nothing here may identify the machine or its user."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from divergence import __version__
from divergence.errors import DivergenceError
from divergence.spec import SideSpec


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or "unknown"


def environment(
    frameworks: dict[str, str], variables: Iterable[str], card: str | None = None
) -> dict[str, str]:
    """`frameworks` are versions by name. `card` names the accelerator that the side runs on."""
    return {
        "hardware": card or _processor(),
        **frameworks,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.machine()}",
        "divergence": __version__,
        **({"processor": _processor()} if card else {}),
        **{name: os.environ[name][:40] for name in variables if name in os.environ},
    }


def public_spec(side: SideSpec, framework: str, version: str) -> str:
    """The interpreter's path says nothing about the numbers, and often holds a user name."""
    return str(
        side.changed("python", f"{framework}-{version}".partition("+")[0]) if side.get("python") else side
    )


def no_such_device(side: SideSpec, present: list[str], instead: str, said: str = "") -> DivergenceError:
    return DivergenceError(
        f"The device {side.device!r} cannot be used; this machine has: {', '.join(present)}. "
        f"Choose among those ({instead}), or run "
        "`divergence record` on the other machine and compare with --against." + said
    )


def refuse_other_settings(side: SideSpec, known: Iterable[str], who: str) -> None:
    """A setting that did nothing would make two sides agree for no reason."""
    names = list(known)
    if unknown := [name for name, _ in side.settings if name not in names]:
        raise DivergenceError(f"{unknown[0]}= is no setting of {who}. Drop it, or use: {', '.join(names)}.")
