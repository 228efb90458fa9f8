"""Raises the system's soft limits on this process, as far as the hard ones allow."""

from __future__ import annotations

import os
import sys

_SPARE_FILES = 64
_STACK_BYTES = 120 << 20  # Linux leaves at least this much room for the stack to grow


def allow_open_files(count: int) -> None:
    """That many more. macOS starts a process with room for 256."""
    if sys.platform != "win32":
        _raise("RLIMIT_NOFILE", len(os.listdir("/dev/fd")) + count + _SPARE_FILES)


def allow_deep_graphs() -> None:
    """Torch frees autograd nodes that Python has seen by recursion, which a long loop overflows."""
    if sys.platform == "linux":
        _raise("RLIMIT_STACK", _STACK_BYTES)


def _raise(name: str, wanted: int) -> None:
    import resource

    soft, hard = resource.getrlimit(getattr(resource, name))
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(getattr(resource, name), (wanted, hard))
