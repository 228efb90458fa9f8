"""What a module keeps between calls: its attributes, with their containers and helper objects."""

from __future__ import annotations

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from divergence.sides.torch import internals, trees

_DEPTH = 4
_LONGEST = 1024  # of a container inside another; a longer one is a vocabulary or a data set
LARGEST_ARRAY = 1 << 24  # bytes; a larger NumPy array is taken for a table that nothing writes to
_MAPPINGS, _COLLECTIONS = (dict, OrderedDict, defaultdict, Counter), (list, deque, set)
_NEVER_HOLDERS = (type(None), bool, int, float, str, torch.Tensor, nn.Module, type)
_PLAIN = frozenset({type(None), bool, int, float, str})
_NOT_PLAIN = frozenset({*internals.BOOKKEEPING, *internals.STATE_TABLES})
_LABELS = ("id2label", "label2id")  # of a configuration that many layers hold
# Their objects, such as loggers and locks, are not the model's state.
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy", "keras", "divergence"]) - {"types"}


class _Tuple:
    """Lets an item of a tuple be replaced, by replacing the tuple where it is held."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key

    def __getitem__(self, position: int) -> Any:
        return self._holder[self._key][position]

    def __setitem__(self, position: int, value: Any) -> None:
        old = self._holder[self._key]
        self._holder[self._key] = tuple.__new__(type(old), [*old[:position], value, *old[position + 1 :]])


class _Fields:
    """An object with `__slots__`, as a mapping."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._target, name, value)


Items = list[tuple[Any, Any]]


def _opened(value: Any, holder: Any, key: Any) -> tuple[Any, Iterable[tuple[Any, Any]]] | None:
    """`value` as something to index, with its items. None if it is not looked into."""
    if key in _LABELS:
        return None
    if type(value) in _MAPPINGS:
        return value, value.items()
    if type(value) in _COLLECTIONS:
        return value, enumerate(value)
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return _Tuple(holder, key), enumerate(value)
    if type(value).__module__.partition(".")[0] in _LIBRARIES or isinstance(value, dict | list):
        return None
    if hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return vars(value), vars(value).items()
    return _Fields(value), trees.fields_of(value).items()


def _holders(module: nn.Module) -> Iterator[tuple[str, Any, Items]]:
    """Each container that the module reaches, with the start of its items' paths, and those items."""
    own = [(key, value) for key, value in vars(module).items() if key not in internals.BOOKKEEPING]
    waiting: deque[tuple[str, Any, Items, int]] = deque([("", vars(module), own, 0)])
    seen = set()
    while waiting:
        prefix, holder, items, depth = waiting.popleft()
        yield prefix, holder, items
        for key, value in items if depth < _DEPTH and type(holder) is not set else ():
            if type(value) in _PLAIN or isinstance(value, _NEVER_HOLDERS) or id(value) in seen:
                continue
            seen.add(id(value))
            if opened := _opened(value, holder, key):
                inner = list(opened[1])
                path = prefix if not depth and key in internals.STATE_TABLES else f"{prefix}{key}."
                if not depth or len(inner) <= _LONGEST:
                    waiting.append((path, opened[0], inner, depth + 1))


def flat_values(module: nn.Module) -> list[Any] | None:
    """All that a module keeps, if that is only tensors, plain values and tuples of those."""
    own = vars(module)
    if type(own.get(internals.CHILDREN)) is not dict:  # a scripted module has tables of its own kind
        return None
    values = [value for key, value in own.items() if key not in _NOT_PLAIN]
    for value in values:
        if type(value) not in _PLAIN and not (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
            return None
    for name in internals.STATE_TABLES:
        values += own[name].values()
    return values


def places(module: nn.Module, kinds: Any) -> Iterator[tuple[str, Any, Any]]:
    """The path, holder and key of each value of these `kinds` that the module keeps."""
    holders: Iterable[tuple[str, Any, Iterable[tuple[Any, Any]]]] = _holders(module)
    if kinds is torch.Tensor and flat_values(module) is not None:
        holders = [("", table := vars(module)[name], table.items()) for name in internals.STATE_TABLES]
    for prefix, holder, items in holders:
        for key, value in items if type(holder) is not set else ():
            if isinstance(value, kinds):
                yield f"{prefix}{key}", holder, key


def _rewinder(value: Any) -> Callable[[], object] | None:
    """For an array or a random generator, a function that puts it back as it is now."""
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= LARGEST_ARRAY:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


class Snapshot:
    """All that a module keeps, at one moment. Tensors are held, not copied."""

    def __init__(self, module: nn.Module) -> None:
        own = vars(module)
        tables = [own, own.get(internals.CHILDREN, {})]  # a traced module has none
        self._inner: list[tuple[Any, Items]] = []
        self._rewinders: list[Callable[[], object]] = []
        if flat_values(module) is not None:
            tables += [own[name] for name in internals.STATE_TABLES]
        else:
            held = [(holder, items) for _, holder, items in _holders(module)]
            values = (
                value for _, items in held for _, value in items if not isinstance(value, _NEVER_HOLDERS)
            )
            self._inner, self._rewinders = held[1:], list(filter(None, map(_rewinder, values)))
        self._tables = tables
        self._copies = [table.copy() if type(table) is dict else dict(table.items()) for table in tables]

    def restore(self) -> None:
        for rewind in self._rewinders:
            rewind()
        for table, copy in zip(self._tables, self._copies):
            _refill(table, copy)
        for holder, items in self._inner:
            if isinstance(holder, list | deque | set):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(value for _, value in items)
            elif not isinstance(holder, _Tuple):  # a tuple came back with its own holder
                _refill(holder, dict(items))


def _refill(holder: Any, items: dict[Any, Any]) -> None:
    for key in holder.keys() - items.keys() if isinstance(holder, dict) else ():
        del holder[key]
    if type(holder) is dict:
        holder.update(items)
        return
    for key, value in items.items():
        holder[key] = value
