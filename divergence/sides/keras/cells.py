"""A model's variables, and the places in which a pass puts its own tensors instead."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Path = tuple[Any, ...]  # an attribute's name, then keys into the lists, tuples and dicts that it holds
Place = tuple[dict[str, Any], Path]  # with an object's attributes
_DEPTH = 3


@dataclass(eq=False)
class WeightCell:
    """One variable, and the places that hold its value."""

    name: str
    variable: Any
    places: list[Place]
    trainable: bool = False
    is_seed: bool = False

    def get(self) -> Any:
        value, path = self.places[0]
        for key in path:
            value = value[key]
        return value

    def set(self, value: Any) -> None:
        """Containers are copied, never changed: Keras tracks them, and some are tuples."""
        for held, (name, *keys) in self.places:
            held[name] = _with(held[name], keys, value)


class GeneratorCell(WeightCell):
    """One of torch's global generators. Its value is its state."""

    def get(self) -> Any:
        return self.variable.get_state()

    def set(self, value: Any) -> None:
        self.variable.set_state(value.cpu())


def _with(container: Any, keys: list[Any], value: Any) -> Any:
    if not keys:
        return value
    copy: Any = dict(container) if isinstance(container, Mapping) else list(container)
    copy[keys[0]] = _with(copy[keys[0]], keys[1:], value)
    return getattr(container, "_make", tuple)(copy) if isinstance(container, tuple) else copy


def plain_name(name: str) -> str:
    """Without the numbers that Keras adds as it goes, and TensorFlow's scopes."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2])


def held_by(layer: Any, kind: type) -> Iterator[tuple[Any, Place]]:
    """The objects of a kind among a layer's attributes, apart from Keras's own lists of them."""

    def within(value: Any, path: Path) -> Iterator[tuple[Any, Place]]:
        if isinstance(value, kind):
            yield value, (vars(layer), path)
        elif isinstance(value, dict | list | tuple) and len(path) <= _DEPTH:
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within(part, (*path, key))

    for name, value in list(vars(layer).items()):
        if not name.startswith(("_self_", "_trainable_", "_non_trainable_", "_auto_")):
            yield from within(value, (name,))
