"""Dataclasses to strict JSON and back. Reading checks every type and runs no code."""

from __future__ import annotations

import dataclasses
import json
import math
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")
_NONFINITE = ("inf", "-inf", "nan")
_ATOMS = frozenset({type(None), bool, int, str})  # JSON takes them as they are


def stored_as(name: str) -> Any:
    """An optional field that has another name in files."""
    return dataclasses.field(default=None, metadata={"stored": name})


@cache
def _fields(cls: Any) -> list[tuple[str, str, Any]]:
    """Each field's name, stored name and default. Empty for a class that is no dataclass."""
    return [
        (
            f.name,
            f.metadata.get("stored", f.name),
            f.default_factory() if callable(f.default_factory) else f.default,
        )
        for f in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ())
    ]


def _plain(value: Any) -> Any:
    if fields := _fields(value.__class__):
        return {
            stored: item if type(item) in _ATOMS else _plain(item)
            for name, stored, default in fields
            if (item := getattr(value, name)) is not default and item != default
        }
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return value if _ATOMS.issuperset(map(type, value)) else [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: item if type(item) in _ATOMS else _plain(item) for key, item in value.items()}
    return value


def dumps(value: object) -> bytes:
    """Fields at their defaults are left out, and inf and NaN become strings."""
    return json.dumps(_plain(value), separators=(",", ":"), allow_nan=False, check_circular=False).encode()


def loads(cls: type[T], data: bytes, migrate: Callable[[Any], Any] = lambda value: value) -> T:
    """Raises ValueError or TypeError if the data is not a `cls`."""
    return _reader(cls)(migrate(json.loads(data)))  # type: ignore[arg-type]


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if hint is float:
        return lambda value: float(
            value if value in _NONFINITE or type(value) is int else _expect(float, value)
        )
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (types.UnionType, Union):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {key: item(v) for key, v in _expect(dict, value).items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        item = _reader(arguments[0])
        return lambda value: origin(item(v) for v in _expect(list, value))
    if origin is tuple:
        items = [_reader(argument) for argument in arguments]
        return lambda value: tuple(read(v) for read, v in zip(items, _expect(list, value), strict=True))
    if dataclasses.is_dataclass(hint):
        build: Any = hint
        hints = get_type_hints(build)
        given = {each.name for each in dataclasses.fields(build) if each.init}  # the others follow from these
        fields = {stored: (name, _reader(hints[name])) for name, stored, _ in _fields(build) if name in given}
        # Unknown fields are skipped, so that a release can add one without a new format version.
        return lambda value: build(
            **{fields[k][0]: fields[k][1](v) for k, v in _expect(dict, value).items() if k in fields}
        )
    return lambda value: _expect(hint, value)
