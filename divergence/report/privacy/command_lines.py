"""A command word by word: its public form, and the private text that this leaves out."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from divergence.errors import DivergenceError
from divergence.sides.loading.code import parse_arguments
from divergence.sides.private_values import is_common_choice, is_secret_name, is_secret_number

HIDDEN = "..."
_ARGUMENT_OPTIONS = ("--arg", "--other-arg")
_SIDE_OPTIONS = ("--devices", "--device")
_LAYER_OPTIONS = ("--layers", "--pair", "--module")  # a layer's name may look like a path
# It ends at the next setting or side, which has no slash before its own `python=`.
_INTERPRETER = re.compile(r"(?<=\+python=).*?(?=(?:\+\w+=|,\s*[a-z])[^/\\]*?(?:\+python=|$)|$)", re.DOTALL)


class Word(NamedTuple):
    option: str  # the one that it may be the value of
    prefix: str  # "--input=" or "-o", if the option is part of the word
    value: str


def words_of(command: str | None) -> list[str]:
    """Empty, unless it is a command of ours: a stranger's file may hold anything."""
    try:
        words = shlex.split(command or "")
    except ValueError:
        return []
    return words if words[:1] == ["divergence"] else []


def _parsed(words: Sequence[str]) -> Iterator[Word]:
    for before, word in zip(["", *words], words):
        attached = re.match(r"(--[\w-]+)=|(-o)(?=.)", word)
        if attached and before != "--text":
            yield Word(attached[1] or attached[2], attached[0], word[attached.end() :])
        else:
            yield Word(before if re.fullmatch(r"-[\w-]+", before) else "", "", word)


def file_name(path: str) -> str:
    """Of a path from any system."""
    return re.split(r"[/\\]", path)[-1] or HIDDEN


def _private_parts(name: str, value: Any) -> list[str]:
    """What may be a secret in one constructor argument."""
    if isinstance(value, dict):
        return [part for key, item in value.items() for part in _private_parts(str(key), [key, item])]
    if isinstance(value, list | tuple | set):
        return [part for item in value for part in _private_parts(name, item)]
    if isinstance(value, bytes):
        return [value.decode(errors="replace")]
    if isinstance(value, str):
        return [] if is_common_choice(value) and not is_secret_name(name) else [value]
    if value is None or isinstance(value, bool):
        return []
    is_secret = is_secret_number(name, value) if isinstance(value, int) else is_secret_name(name)
    return [str(value)] if is_secret else []


def _argument(word: str) -> tuple[str, list[str]]:
    """The name in `NAME=VALUE`, and the private parts of the value."""
    try:
        ((name, value),) = parse_arguments((word,)).items()
    except DivergenceError:  # also for a value that is hidden already
        name, equals, value = word.partition("=")
        return (name if equals else HIDDEN), [value]
    return name, _private_parts(name, value)


def public_command(words: Sequence[str], model_ids: Collection[str], folders: Collection[str]) -> str:
    """Without folders, input text and private arguments. Only the caller can tell which words are what."""

    def public(word: Word) -> str:
        if word.option == "--text" or word.value in folders:
            return HIDDEN
        if word.option in _ARGUMENT_OPTIONS:
            name, private = _argument(word.value)
            return f"{name}={HIDDEN}" if private else word.value
        if word.option in _SIDE_OPTIONS:
            return _INTERPRETER.sub(lambda path: file_name(path[0]), word.value)
        is_no_path = word.option in _LAYER_OPTIONS or word.value in model_ids
        return word.value if is_no_path or not word.value else file_name(word.value)

    return shlex.join(word.prefix + public(word) for word in _parsed(words))


def private_values(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with the name that it was given under. A script's options count if they are named like secrets."""
    for word in _parsed(words):
        if word.option in _ARGUMENT_OPTIONS:
            name, private = _argument(word.value)
            yield from ((name, part) for part in private)
        elif word.option == "--text" or is_secret_name(word.option):
            yield word.option, word.value


def paths(words: Sequence[str]) -> Iterator[str]:
    """The words that have a folder in them."""
    for word in _parsed(words):
        found = _INTERPRETER.findall(word.value) if word.option in _SIDE_OPTIONS else [word.value]
        if word.option in _ARGUMENT_OPTIONS:
            found = _argument(word.value)[1]
        if word.option not in (*_LAYER_OPTIONS, "--text"):
            yield from (path for path in found if re.search(r"[/\\]", path))
