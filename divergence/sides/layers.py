"""Which of a model's layers are watched, and their options in words."""

from __future__ import annotations

import re
import types
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from divergence.errors import DivergenceError
from divergence.sides.private_values import digest, is_secret_number, without_private_text

Layer = TypeVar("Layer")
_CHOICE = re.compile(r"act|approx|mode$|type|pad|norm|pool|reduction|impl|nonlinear|style|method")
_NUMBERS = bool, int, float
_SIDE_WORD = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?|(torch\.)?b?float\d+")


def names_a_side(text: str) -> bool:
    return bool(_SIDE_WORD.fullmatch(text))


def select(layers: Mapping[str, Layer], patterns: tuple[str, ...], depth: int | None) -> dict[str, Layer]:
    """The model itself, and the layers within `depth` that match a pattern or lie inside one that does."""

    def matches(name: str) -> bool:
        parts = name.split(".")
        lineage = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return not patterns or any(n == p or fnmatchcase(n, p) for n in lineage for p in patterns)

    chosen = {
        name: layer
        for name, layer in layers.items()
        if not name or (matches(name) and (depth is None or name.count(".") < depth))
    }
    if patterns and len(chosen) == 1:
        some = ", ".join(list(layers)[1:9])
        raise DivergenceError(f"No layer matches --layers {' '.join(patterns)}. The names start: {some}.")
    return chosen


def _word(value: Any, name: str) -> str | None:
    if value is None or isinstance(value, _NUMBERS):
        return repr(value)
    if isinstance(value, str):
        if not re.fullmatch(r"\w{1,24}", value) or names_a_side(value):
            return None
        return repr(value) if _CHOICE.search(name) else f"text {digest(value)}"
    if isinstance(value, tuple) and len(value) <= 8:
        words = [_word(item, name) for item in value]
        return None if None in words else f"({', '.join(filter(None, words))})"
    return value.__name__ if isinstance(value, types.FunctionType | types.BuiltinFunctionType) else None


def plain_arguments(
    attributes: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """A layer's simple attributes and the simple arguments of one call, as text."""
    given = {
        **{k: v for k, v in attributes.items() if k[:1] != "_" and k not in ("training", "inplace")},
        **{f"argument {position}": value for position, value in enumerate(args)},
        **{f"argument {name}": value for name, value in kwargs.items()},
    }
    words = {name: _word(value, name) for name, value in given.items()}
    return public_arguments({name: word for name, word in words.items() if word is not None})


def public_arguments(arguments: Mapping[str, str]) -> dict[str, str]:
    """Without secret numbers, and with a digest for any text but a choice such as "tanh"."""
    return {
        name: without_private_text(word) if "'" in word else word
        for name, word in arguments.items()
        if not (word.isdecimal() and is_secret_number(name, int(word)))
    }
