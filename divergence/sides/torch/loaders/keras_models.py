"""Keras 3 models on the torch backend. Keras hides its layers and variables, so they are listed here."""

from __future__ import annotations

import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError, summary
from divergence.sides.torch.capture import draws
from divergence.sides.torch.loaders.formats import Format, needs_extra, needs_trust, reading
from divergence.sides.torch.subject import Anatomy, Cell
from divergence.sides.torch.trees import Batch

_BACKEND = "KERAS_BACKEND"


@contextmanager
def torch_backend() -> Iterator[None]:
    """Keras picks its backend as it is imported, by this module or by the user's code."""
    before = os.environ.get(_BACKEND)
    os.environ[_BACKEND] = "torch"
    try:
        yield
    finally:
        os.environ.pop(_BACKEND) if before is None else os.environ.update({_BACKEND: before})


def is_model(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))


def _children(layer: Any) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=False)


def _is_whole(layer: Any) -> bool:
    """A built-in layer may call its parts on one device and fuse them on another, so it counts as one."""
    return type(layer).__module__.startswith("keras.") and not isinstance(layer, sys.modules["keras"].Model)


class KerasModel(nn.Module):
    """Calls a Keras model as torch calls a module: one argument for each input, and the mode as a flag."""

    keras: Any

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise _wrong_backend()
        super().__init__()
        vars(self)["keras"] = model  # not a submodule: torch would list every variable many times
        self.layers = self._sublayers(model, "", {id(model)})
        self.training = False

    @classmethod
    def _sublayers(cls, parent: Any, prefix: str, seen: set[int]) -> dict[str, Any]:
        found = {}
        for layer in () if _is_whole(parent) else _children(parent):
            if id(layer) in seen or layer is getattr(parent, "_functional", None):
                continue
            seen.add(id(layer))
            if type(layer).__name__ != "InputLayer":
                found[prefix + layer.name] = layer
                found.update(cls._sublayers(layer, f"{prefix}{layer.name}.", seen))
        return found

    @property
    def inputs(self) -> list[Any]:
        try:
            return list(self.keras.inputs or ())
        except (AttributeError, ValueError):  # a subclass, which declares none
            return []

    def train(self, mode: bool = True) -> KerasModel:
        for layer in (self, *self.layers.values()):
            vars(layer)["training"] = mode
        return self

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self.inputs:
            given = list(signature(self).bind(*inputs, **named).args)
            structure = getattr(self.keras, "_inputs_struct", given[0])
            packed = sys.modules["keras"].tree.pack_sequence_as(structure, given)
        else:
            packed = named or (inputs[0] if len(inputs) == 1 else list(inputs))
        return self.keras(packed, training=self.training)


def signature(model: KerasModel) -> inspect.Signature:
    names = [re.sub(r"\W|^(?=\d)", "_", given.name) for given in model.inputs] or ["inputs"]
    return inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])


class KerasAnatomy(Anatomy):
    follows_dtype = False

    def __init__(self, model: KerasModel) -> None:
        self._listed = {id(layer) for layer in model.layers.values()}

    def layers(self, model: nn.Module) -> dict[str, nn.Module]:
        assert isinstance(model, KerasModel)
        return {"": model, **model.layers}

    def cells(self, name: str, layer: nn.Module) -> Iterator[Cell]:
        own = layer.keras if isinstance(layer, KerasModel) else layer
        seen: dict[int, None] = {}
        paths: list[str] = []
        for path, variable in self._variables(own, ""):
            if id(variable) not in seen and isinstance(variable._value, torch.Tensor):
                seen[id(variable)] = None
                paths.append(path)
                repeats = paths.count(path) - 1
                yield Cell(name, f"{path}_{repeats}" if repeats else path, vars(variable), "_value")

    def _variables(self, layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            yield prefix + re.sub(r"_\d+$", "", variable.name), variable  # Keras numbers names as it goes
        for generator in layer._seed_generators:
            yield "seed", generator.state
        for child in _children(layer):
            if id(child) not in self._listed:
                yield from self._variables(child, prefix + re.sub(r"_\d+$", "", child.name) + ".")

    def is_saved(self, layer: nn.Module, cell: Cell) -> bool:
        return True

    def scope(self, device: torch.device) -> AbstractContextManager[Any]:
        return sys.modules["keras"].device(str(device))


def _wrong_backend() -> DivergenceError:
    return DivergenceError(
        "Keras was imported with another backend. Set KERAS_BACKEND=torch before importing it."
    )


def read(path: Path, kind: Format, trust: bool, code: types.ModuleType | None) -> Any:
    """The saved model. `code` is the user's own, which may define custom layers and functions."""
    try:
        import keras
        from keras.src.legacy.saving.legacy_h5_format import load_model_from_hdf5
        from keras.src.saving.saving_lib import _load_model_from_fileobj
    except ImportError as error:
        raise needs_extra(f"{path}, {kind.value},", "keras", error) from None
    if keras.backend.backend() != "torch":
        raise _wrong_backend()
    own = {
        name: value
        for name, value in (vars(code) if code else {}).items()
        if (isinstance(value, type) and hasattr(value, "from_config"))
        or (trust and inspect.isfunction(value))
    }
    guarded = "safe_mode" in inspect.signature(load_model_from_hdf5).parameters
    if kind is Format.KERAS_H5 and not guarded and not trust:
        raise needs_trust(path, f"is a legacy file, which Keras {keras.__version__} reads with no safe mode")
    with reading(path, kind.value), keras.device("cpu"):
        try:  # not by keras.saving.load_model, which goes by the suffix
            if kind is Format.KERAS_H5:
                return load_model_from_hdf5(
                    str(path), own, False, **({"safe_mode": not trust} if guarded else {})
                )
            with path.open("rb") as file:
                return _load_model_from_fileobj(file, own, False, not trust)
        except (TypeError, ValueError) as error:
            if re.search("safe_mode|enable_unsafe_deserialization", str(error)):
                raise needs_trust(path, "holds a Lambda layer or another pickled object") from None
            if lacking := re.search(
                r"(?:Could not locate \w+|Unknown \w+( \w+)?:) '(?P<name>[^']+)'", str(error)
            ):
                raise DivergenceError(
                    f"{path} needs the custom object {lacking['name']}. Name the file that defines it, as in "
                    "--model layers.py. A function that is not registered with Keras also needs --trust."
                ) from None
            raise


def load_weights(model: Any, path: Path, code: str) -> None:
    try:
        model.load_weights(str(path))
    except (ValueError, OSError) as error:
        raise DivergenceError(
            f"{path} does not fit {code}: {summary(error)}\n"
            "Name a function that builds the trained model, and keep the file's .weights.h5 or .h5 ending."
        ) from None


def as_buffers(model: KerasModel) -> None:
    """Keras keeps running statistics as parameters. As plain tensors, they carry over between steps."""
    for variable in model.keras.non_trainable_variables:
        variable._value = variable._value.detach()


def _vocabulary(model: KerasModel, given: Any) -> int | None:
    """How many ids an input may hold: the size of the table that it goes to."""
    readers = [] if given is None else given._keras_history.operation._outbound_nodes
    for layer in [node.operation for node in readers] or list(model.layers.values())[:1]:
        parts = layer._flatten_layers() if hasattr(layer, "_flatten_layers") else []
        if sizes := [part.input_dim for part in parts if type(part).__name__ == "Embedding"]:
            return sizes[0]
    return None


def proposals(model: KerasModel, shape: tuple[int, ...] | None) -> Iterator[Batch]:
    """A batch for the inputs that the model declares, or for the shape that it was built with."""
    built = next(iter((getattr(model.keras, "_build_shapes_dict", None) or {}).values()), None)
    declared = [(given, given.shape, given.dtype) for given in model.inputs]
    if not declared and (shape or (built and not isinstance(built[-1], list | tuple))):
        declared = [(None, shape or built, "float32")]
    batch = []
    for position, (given, sizes, dtype) in enumerate(declared):
        rows, free = (shape[0] if shape else sizes[0] or 4), 64 if len(sizes) == 4 else 16
        if shape and len(shape) > 1:
            free = shape[1]
        sizes = shape if shape and not position else (rows, *(size or free for size in sizes[1:]))
        key, vocabulary = f"batch/{position}", _vocabulary(model, given)
        if vocabulary or "float" not in dtype:
            ids = draws.integers(key, sizes, 0, vocabulary or 2)
            batch.append(ids.bool() if dtype == "bool" else ids)
        else:
            batch.append(draws.normal(key, sizes).to(getattr(torch, dtype)))
    if batch:
        yield tuple(batch), {}
