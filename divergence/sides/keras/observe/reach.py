"""Reads the user's code in a Keras model, without running it, to find all that it could touch.

The model is run again beside the script's own call. That is safe if its code can reach only the array
libraries and data that can be put back. Anything else, such as a file or a logger, is an obstacle.
"""

from __future__ import annotations

import argparse
import builtins
import dis
import enum
import functools
import inspect
import numbers
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from divergence.sides.keras.structure import KerasStructure

# Their code is not read. It computes, unless it is asked for by one of the `_WAYS_OUT`.
_LIBRARIES = {
    "keras", "tf_keras", "keras_hub", "keras_cv", "keras_nlp", "tensorflow", "tensorflow_probability", "jax",
    "jaxlib", "flax", "torch", "numpy", "scipy", "einops", "ml_dtypes", "divergence",
    "abc", "collections", "contextlib", "copy", "dataclasses", "functools", "itertools", "math", "operator",
    "_operator", "random", "re", "reprlib", "time", "typing", "warnings", "_warnings",
}  # fmt: skip
_WAYS_OUT = {
    "open", "print", "os", "sys", "io", "gfile", "write_file", "WriteFile", "tofile", "dump", "memmap",
    "open_memmap", "get_file", "save", "savez", "savez_compressed", "savetxt", "savemat", "save_weights",
    "save_model", "save_img", "export", "plot_model", "summary", "tensorboard", "callbacks", "debug",
    "logging", "get_logger", "print_v2", "Print", "PrintV2", "print_tensor", "print_msg", "debug_print",
}  # fmt: skip
_WRITING_TYPES = {"io", "gfile", "memmap", "summary", "tensorboard", "callbacks"}  # by name or by module
_BUILT_IN_WAYS_OUT = {"input", "breakpoint", "exec", "eval", "globals", "vars", "__import__"}
_NOT_RUN_IN_A_PASS = {
    "__init__", "__new__", "build", "compile", "fit", "evaluate", "predict", "train_step", "test_step",
    "predict_step", "compute_metrics", "summary", "save", "save_weights", "load_weights", "export",
    "train_function", "test_function", "predict_function", "train_tf_function",
}  # fmt: skip
_PLAIN = (type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, np.generic, np.dtype)


class _Obstacle(Exception):
    """Something whose use could not be taken back."""


@dataclass(frozen=True)
class _Code:
    """What one function's instructions name, with those of the functions that it defines."""

    names: frozenset[str]  # of globals and attributes alike
    texts: frozenset[str]  # which `getattr` may take for names
    globals_read: frozenset[str]
    globals_written: frozenset[str]
    imports: frozenset[str]


@functools.cache
def _read(code: CodeType) -> _Code:
    inner = [_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def operands(*opnames: str) -> frozenset[str]:
        return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in opnames)

    texts = frozenset(constant for constant in code.co_consts if isinstance(constant, str))
    return _Code(
        frozenset(code.co_names).union(*(each.names for each in inner)),
        texts.union(*(each.texts for each in inner)),
        operands("LOAD_GLOBAL", "LOAD_NAME").union(*(each.globals_read for each in inner)),
        operands("STORE_GLOBAL", "DELETE_GLOBAL").union(*(each.globals_written for each in inner)),
        operands("IMPORT_NAME").union(*(each.imports for each in inner)),
    )


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_of_a_library(function: FunctionType) -> bool:
    """By its file, since a decorator and a saved `Lambda` both take another module's name."""
    package = _package(function.__globals__.get("__name__"))
    home = getattr(sys.modules.get(package), "__file__", None) if package in _LIBRARIES else None
    if home and os.path.basename(home) == "__init__.py":
        home = os.path.dirname(home)
    return bool(home) and function.__code__.co_filename.startswith(str(home))


def _own_classes(kind: type) -> list[type]:
    """The class and its bases, less those of the libraries."""
    return [k for k in kind.__mro__ if k is not object and _package(k.__module__) not in _LIBRARIES]


class Reach:
    """`starts` are what a pass calls. With no `obstacle`, they can change only what is listed here."""

    def __init__(self, structure: KerasStructure, starts: Iterable[Any]) -> None:
        self._structure = structure
        self.obstacle: str | None = None
        self.data: list[Any] = []  # containers, arrays, tensors, variables and closures' cells
        self.objects: list[Any] = []  # the user's own instances, classes and modules
        self.global_names: list[tuple[dict[str, Any], str]] = []
        self.user_code: list[Any] = []  # enough `starts` to find the same again
        self._names = {"get_initial_state"}  # the attributes that any code so far may ask for
        self._seen: dict[int, Any] = {}
        self._waiting = deque((start, "the model") for start in starts)
        try:
            while self._waiting:
                while self._waiting:
                    self._visit(*self._waiting.popleft())
                for each in self.objects:
                    self._add_named_attributes(each)
        except _Obstacle as obstacle:
            self.obstacle = str(obstacle)

    def _add(self, values: Iterable[Any], user: str) -> None:
        new = (value for value in values if not isinstance(value, _PLAIN) and id(value) not in self._seen)
        self._waiting.extend((value, user) for value in new)

    def _visit(self, value: Any, user: str) -> None:
        """`user` names the code that has the value in hand."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType) and not _is_of_a_library(value):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._add([value.__func__, value.__self__], user)
        elif isinstance(value, functools.partial):
            self._add([value.func, *value.args, *value.keywords.values()], user)
        elif isinstance(value, staticmethod | classmethod):
            self._add([value.__func__], user)
        elif isinstance(value, property):
            self._add([value.fget, value.fset], user)
        elif isinstance(value, ModuleType | type | FunctionType | BuiltinMethodType):
            self._visit_named(value, user)
        else:
            self._visit_instance(value, user)

    def _visit_function(self, function: FunctionType) -> None:
        code, user = _read(function.__code__), function.__qualname__.rpartition("<locals>.")[2]
        unknown = {name for name in code.imports if _package(name) not in _LIBRARIES}
        parts = {part for name in code.imports for part in name.split(".")}
        if ways_out := (code.names | parts) & _WAYS_OUT | code.globals_read & _BUILT_IN_WAYS_OUT | unknown:
            raise _Obstacle(f"{user} uses {min(ways_out)}")
        self.user_code.append(function)
        self._names |= code.names | code.texts
        self.global_names += [(function.__globals__, name) for name in code.globals_written]
        self._add((function.__globals__.get(name) for name in code.globals_read), user)
        self._add([*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__], user)

    def _visit_named(self, value: Any, user: str) -> None:
        """A module, a class, or a function whose code is not read."""
        owner = getattr(value, "__self__", None) if isinstance(value, BuiltinMethodType) else None
        if owner is not None and not isinstance(owner, ModuleType):  # a method, such as a list's `append`
            self._add([owner], user)
            return
        module = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
        package, words = _package(module), {*module.split("."), value.__name__}
        if package in _LIBRARIES or vars(builtins).get(value.__name__) is value:
            if words & _WAYS_OUT or (package == "builtins" and words & _BUILT_IN_WAYS_OUT):
                raise _Obstacle(f"{user} uses {value.__name__}")
            self._add([getattr(value, "__wrapped__", None)] * isinstance(value, FunctionType), user)
        elif package in sys.stdlib_module_names or isinstance(value, BuiltinMethodType):
            raise _Obstacle(f"{user} uses {value.__name__}")
        else:
            self.objects.append(value)

    def _visit_instance(self, value: Any, user: str) -> None:
        kind, api = type(value), self._structure.api
        own_classes = _own_classes(kind)
        words = {word for each in kind.__mro__ for word in (*each.__module__.split("."), each.__name__)}
        if words & _WRITING_TYPES or hasattr(kind, "__next__"):  # an iterator cannot be put back
            raise _Obstacle(f"{user} uses a {kind.__name__}")
        if isinstance(value, CellType):
            self.data.append(value)
            self._add(contents_of(value), user)
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self.data.append(value)
            self._add(value.values() if isinstance(value, dict) else value, user)
            self._add([getattr(value, "default_factory", None)], user)
            is_own = _package(kind.__module__) not in _LIBRARIES | sys.stdlib_module_names
            self.objects += [value] if is_own and hasattr(value, "__dict__") else []
        elif isinstance(value, np.ndarray) or api.backend.is_tensor(value) or api.is_variable(value):
            self.data.append(value)
        elif isinstance(value, SimpleNamespace | argparse.Namespace):
            self.objects.append(value)
        elif not own_classes:
            self.data.append(value)  # it may be a random generator
            self._add_callables(value, user)
            self._add(filter(api.is_variable, getattr(value, "__dict__", {}).values()), user)
        elif hasattr(value, "__dict__") and all(map(_is_readable, own_classes)):
            self.objects.append(value)
            self.user_code.append(value)
            self._add_callables(value, user)
        else:
            raise _Obstacle(f"{user} uses a {kind.__name__}")

    def _add_callables(self, value: Any, user: str) -> None:
        """What a library's own code may call in the object: an activation, a loss, a hook."""
        held = (
            part for name, part in getattr(value, "__dict__", {}).items() if name not in _NOT_RUN_IN_A_PASS
        )
        parts = (item for part in held for item in _items_of(part))
        never_run = self._structure.api.keras.metrics.Metric | weakref.ref
        self._add((part for part in parts if callable(part) and not isinstance(part, never_run)), user)

    def _add_named_attributes(self, value: Any) -> None:
        """Those that the user's code names, and the methods that Python or a library calls by itself."""
        kind = value if isinstance(value, type | ModuleType) else type(value)
        is_layer = isinstance(kind, type) and issubclass(kind, self._structure.api.keras.layers.Layer)
        may_be_made = value is kind and not is_layer
        classes = _own_classes(kind) if isinstance(kind, type) else []
        if isinstance(value, SimpleNamespace | argparse.Namespace | dict | list | tuple):
            classes = [each for each in classes if _is_readable(each)]
        user = getattr(kind, "__name__", "the model")
        self._add((part for name, part in vars(value).items() if name in self._names), user)
        for each in classes:
            bases = [base for base in each.__mro__ if base not in classes]
            for name, part in vars(each).items():
                is_implied = name.startswith("__") or any(name in vars(base) for base in bases)
                is_run = is_implied and isinstance(part, FunctionType | property | staticmethod)
                is_run &= may_be_made or name not in _NOT_RUN_IN_A_PASS
                is_named = name in self._names and not inspect.ismemberdescriptor(part)
                self._add([part] if is_run or is_named else [], user)


def _is_readable(kind: type) -> bool:
    """Whether it is a class of Python code that is not Python's own, whose methods can be read."""
    is_extension = any(
        inspect.ismethoddescriptor(part) and hasattr(part, "__objclass__") for part in vars(kind).values()
    )
    return _package(kind.__module__) not in sys.stdlib_module_names and not is_extension


def _items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else [value]


def contents_of(cell: CellType) -> list[Any]:
    """Nothing, if its variable has no value yet."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []
