"""Tells whose model a value is, without importing any framework."""

from __future__ import annotations

import sys
from typing import Any, Literal

Framework = Literal["keras", "torch", "pytensor", "onnx"]
# Keras comes first, because on its torch back end a layer is a torch module too.
_MODEL_CLASSES: tuple[tuple[Framework, str, str], ...] = (
    ("keras", "keras.layers", "Layer"),
    ("keras", "tf_keras.layers", "Layer"),
    ("torch", "torch.nn", "Module"),
)


def imported_class(module: str, name: str) -> Any:
    """For `isinstance` and `issubclass`. If nobody has imported the module, nothing is of that class."""
    return getattr(sys.modules.get(module), name, ())


def framework_of_class(kind: type) -> Framework | None:
    found = (framework for framework, *place in _MODEL_CLASSES if issubclass(kind, imported_class(*place)))
    return next(found, None)


def framework_of(model: Any) -> Framework | None:
    """A PyTensor model is its outputs: one variable, or a list or dict of them."""
    parts = (
        list(model.values()) if type(model) is dict else model if type(model) in (list, tuple) else [model]
    )
    if parts and all(isinstance(part, imported_class("pytensor.graph.basic", "Variable")) for part in parts):
        return "pytensor"
    return framework_of_class(type(model))
