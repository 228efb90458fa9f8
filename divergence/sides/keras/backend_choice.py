"""Keras and its back ends read their settings as they are imported. This sets them before that."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from divergence.spec import KERAS_BACKENDS, SideSpec

_BACKEND = "KERAS_BACKEND"
# TensorFlow and JAX would each take nearly all of a GPU's memory, and leave none for the other side.
_DEFAULTS = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def configured() -> str:
    """The back end that the user's own `import keras` gets."""
    if chosen := os.environ.get(_BACKEND):
        return chosen
    file = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"), "keras.json")
    try:
        return str(json.loads(file.read_bytes())["backend"])
    except (OSError, ValueError, KeyError, TypeError):  # Keras passes over such a file too
        return "tensorflow"


def is_installed(package: str) -> bool:
    return bool(sys.modules.get(package)) or find_spec(package) is not None


@contextmanager
def variables_set() -> Iterator[None]:
    """If the configured back end is missing, Keras gets one that is installed."""
    wanted = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    if configured() not in KERAS_BACKENDS or not is_installed(configured()):
        wanted[_BACKEND] = next(filter(is_installed, KERAS_BACKENDS), "tensorflow")
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def process_variables(side: SideSpec) -> dict[str, str]:
    """The environment of a process that runs this side. A torch model reads none of them."""
    variables = {}
    if (backend := side.get("backend")) in KERAS_BACKENDS:
        variables[_BACKEND] = str(backend)
    if onednn := side.get("onednn"):
        variables["TF_ENABLE_ONEDNN_OPTS"] = str(int(onednn == "on"))
    if threads := side.get("threads"):
        variables.update(TF_NUM_INTRAOP_THREADS=threads, TF_NUM_INTEROP_THREADS=threads)
    if side.get("deterministic") == "on":
        variables["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
    return variables
