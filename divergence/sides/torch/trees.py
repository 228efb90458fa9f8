"""Finds the tensors inside whatever a layer takes or returns, and builds such values again."""

from __future__ import annotations

import copy
import enum
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from divergence.terms import EFFECT

_PLAIN = (type(None), bool, int, float, str)
_OPAQUE = (
    torch.Size, torch.nn.Module, torch.Generator, type, enum.Enum,
    types.FunctionType, types.MethodType, types.ModuleType,
)  # fmt: skip
_DEPTH = 12
_FEW = 8

Batch = tuple[tuple[Any, ...], dict[str, Any]]
Leaves = list[tuple[str, torch.Tensor]]


class TensorPlaceholder:
    """Stands where a tensor was."""


Visit = Callable[[str, Any], Any]


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, whether it keeps them in `__dict__` or in `__slots__`."""
    slots = (
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    )
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _join(path: str, key: object) -> str:
    name = str(key) if isinstance(key, (*_PLAIN, tuple)) else type(key).__name__
    return f"{path}.{name}" if path else f"\\{name}" if name.startswith(EFFECT) else name


def _is_whole(value: Any) -> bool:
    """Whether a value counts as one piece: an array, a long list of numbers, or something with no parts."""
    if type(value) in (list, tuple):
        return len(value) > _FEW and all(type(item) in (int, float, bool) for item in value)
    return isinstance(value, _OPAQUE) or hasattr(type(value), "__array__") or hasattr(type(value), "tobytes")


def _map(value: Any, leaf: Visit, other: Visit, path: str, parents: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor | TensorPlaceholder):
        return leaf(path, value)
    if id(value) in parents or len(parents) > _DEPTH:
        return value
    if type(value) in _PLAIN or _is_whole(value):
        other(path, value)
        return list(value) if type(value) is list else value
    inside = (*parents, id(value))

    def child(key: object, item: Any) -> Any:
        return _map(item, leaf, other, _join(path, key), inside)

    kind = type(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(kind, [child(name, item) for name, item in zip(value._fields, value)])
    if isinstance(value, tuple | list | deque):
        items = [child(position, item) for position, item in enumerate(value)]
        return deque(items, value.maxlen) if isinstance(value, deque) else kind(items)
    if isinstance(value, dict):
        # Without running the class's own code, which may insist on real tensors.
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        built = base.__new__(kind)
        for key, item in base.items(value):
            base.__setitem__(built, key, child(key, item))
        for name, item in getattr(value, "__dict__", {}).items():
            vars(built)[name] = base.get(built, name) if base.__contains__(value, name) else child(name, item)
        if isinstance(value, defaultdict):
            built.default_factory = value.default_factory
        return built
    if not (fields := fields_of(value)):
        if not hasattr(value, "__dict__"):
            other(path, value)
        return value
    changed = {name: new for name, item in fields.items() if (new := child(name, item)) is not item}
    try:
        built = copy.copy(value)
    except Exception:  # holds a lock or a handle; it is passed on as it is
        return value
    for name, item in changed.items():
        object.__setattr__(built, name, item)
    return built


def _ignore(path: str, value: Any) -> None:
    pass


def map_leaves(value: Any, leaf: Visit, other: Visit = _ignore) -> Any:
    """A copy of `value` with `leaf(path, tensor)` in place of each tensor or hole. `other` sees the rest."""
    return _map(value, leaf, other, "", ())


def map_batch(batch: Batch, leaf: Visit, other: Visit = _ignore) -> Batch:
    """`map_leaves` for a call's arguments, whose paths start with a position or a keyword."""
    positional = tuple(_map(item, leaf, other, str(n), ()) for n, item in enumerate(batch[0]))
    return positional, map_leaves(batch[1], leaf, other)


def split(value: Any, walk: Callable[..., Any] = map_leaves, other: Visit = _ignore) -> tuple[Any, Leaves]:
    """A skeleton with holes, and the tensors that fill them."""
    leaves: Leaves = []

    def cut(path: str, tensor: torch.Tensor) -> TensorPlaceholder:
        leaves.append((path, tensor))
        return TensorPlaceholder()

    return walk(value, cut, other), leaves


def to_json(skeleton: Any) -> Any:
    """A skeleton of plain containers as JSON. Raises TypeError for anything else."""
    if isinstance(skeleton, TensorPlaceholder):
        return {"tensor": None}
    if isinstance(skeleton, float):
        return {"float": repr(skeleton)}
    if isinstance(skeleton, str) and not re.fullmatch(r"[\w.-]{0,24}", skeleton):
        raise TypeError("text that may be a path or private is not stored")
    if type(skeleton) in _PLAIN:
        return skeleton
    if type(skeleton) in (tuple, list, PackedSequence):
        return {type(skeleton).__name__: [to_json(item) for item in skeleton]}
    if type(skeleton) is dict and all(isinstance(key, str) for key in skeleton):
        return {"dict": {key: to_json(item) for key, item in skeleton.items()}}
    raise TypeError(f"{type(skeleton).__name__} has no JSON form")


def from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("tensor", "float"):
        return TensorPlaceholder() if kind == "tensor" else float(content)
    if kind == "dict":
        return {key: from_json(item) for key, item in content.items()}
    items = [from_json(item) for item in content]
    return items if kind == "list" else tuple.__new__(PackedSequence if kind != "tuple" else tuple, items)
