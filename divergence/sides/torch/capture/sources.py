"""Finds the line of the user's code that is running."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from functools import cache
from types import CodeType, FrameType

import torch

import divergence

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENTRY = os.path.join(_OURS, "passes.py"), os.path.join(_OURS, "replay", "replay.py")
_NOT_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
    "<",
)
_NOT_OWN = (os.path.dirname(divergence.__file__) + os.sep, os.path.dirname(os.__file__) + os.sep, *_NOT_USERS)


_QUOTED = re.compile(r"""(?P<key>(?<=[\w)\]])\[['"]\w+['"]\])|(?P<quote>['"])(\\.|.)*?((?P=quote)|$)""")


@cache
def _line(file: str, number: int) -> str:
    # Folders often name the user, so they go from the file's name and from any path that the line quotes.
    text = re.sub(
        r"""(?<=['"])(?:[A-Za-z]:|~)?[/\\][^'"]*[/\\]""", "", linecache.getline(file, number).strip()
    )
    return f"{os.path.basename(file)}:{number}: {text[:120]}".rstrip(": ")


def _is_users(file: str) -> bool:
    return not file.startswith((_OURS, *_NOT_USERS))


def caller() -> str | None:
    """The innermost frame that is neither torch's nor ours, looking no further out than the model."""
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_filename not in _ENTRY:
        if _is_users(frame.f_code.co_filename):
            return _line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@cache
def _is_own(file: str) -> bool:
    """Whether it is part of the user's own project, and of no installed library."""
    return "-packages" + os.sep not in file and not file.startswith(_NOT_OWN)


def own_line() -> str | None:
    """The innermost frame in the user's own project."""
    frame: FrameType | None = inspect.currentframe()
    while frame and not _is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return _without_texts(frame.f_code.co_filename, frame.f_lineno) if frame else None


@cache
def _without_texts(file: str, number: int) -> str:
    """A script's line may quote a prompt or a password. Only a key, as in `batch["ids"]`, is kept."""
    text = linecache.getline(file, number).strip()
    may_be_inside_a_text = '"""' in text or "'''" in text
    text = "" if may_be_inside_a_text else _QUOTED.sub(lambda found: found["key"] or '"..."', text)
    return f"{os.path.basename(file)}:{number}: {text.partition('#')[0][:120]}".rstrip(": ")


def last_line_of(stack_trace: str) -> str | None:
    """The innermost line of the user's in a printed stack."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    return next((_line(file, int(number)) for file, number in reversed(frames) if _is_users(file)), None)


def definition(kind: type, only_own: bool = False) -> str | None:
    """Where a layer defines `forward`: the line of its `def`, inside any decorators. Never one of torch's."""
    forward = inspect.unwrap(inspect.getattr_static(kind, "forward"))
    enclosed = (
        inspect.getclosurevars(forward).nonlocals.values()
        if inspect.isfunction(forward) and forward.__name__ != "forward"
        else ()
    )
    forward = next((f for f in enclosed if getattr(f, "__name__", None) == "forward"), forward)
    code: CodeType | None = getattr(inspect.unwrap(forward), "__code__", None)
    return _definition_line(code) if code and (_is_own if only_own else _is_users)(code.co_filename) else None


@cache
def _definition_line(code: CodeType) -> str:
    numbers = range(code.co_firstlineno, code.co_firstlineno + 60)
    is_decorated = linecache.getline(code.co_filename, numbers[0]).lstrip().startswith("@")
    lines = (
        n
        for n in numbers
        if is_decorated and linecache.getline(code.co_filename, n).lstrip().startswith("def ")
    )
    return _line(code.co_filename, next(lines, numbers[0]))


def parameter_names(layer: torch.nn.Module) -> tuple[str, ...]:
    forward = inspect.unwrap(inspect.getattr_static(type(layer), "forward"))
    code: CodeType | None = getattr(forward, "__code__", None)
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
