"""Modules that the user asks to have imported, such as one that registers a device with torch."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from divergence.errors import DivergenceError, summary

VARIABLE = "DIVERGENCE_IMPORTS"  # their names, with commas. Every process that we start inherits it


def names() -> list[str]:
    found = [name for name in os.environ.get(VARIABLE, "").split(",") if name]
    if bad := [name for name in found if not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)*", name)]:
        raise DivergenceError(f"--import takes the name of a module, as in torch_xla; got {bad[0]!r}.")
    return found


@contextmanager
def asked_for(modules: Sequence[str]) -> Iterator[None]:
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = ",".join([*names(), *modules])
    try:
        names()
        yield
    finally:
        os.environ.pop(VARIABLE) if before is None else os.environ.update({VARIABLE: before})


def load() -> None:
    for name in names():
        try:
            importlib.import_module(name)
        except Exception as error:
            raise DivergenceError(
                f"--import {name} failed ({summary(error)}). Install it, or put its folder on PYTHONPATH."
            ) from None
