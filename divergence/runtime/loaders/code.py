"""Code references: `file.py:name` and `package.module:name`."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any


def resolve(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).resolve().parent))
        where = Path(where).stem
    return getattr(importlib.import_module(where), name)
