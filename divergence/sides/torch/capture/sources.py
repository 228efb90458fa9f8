"""Finds the line of the user's code that is running."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from functools import cache
from types import CodeType, FrameType

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENTRY = os.path.join(_OURS, "passes.py"), os.path.join(_OURS, "replay", "replay.py")
_NOT_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib",
    "<",
)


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


def last_line_of(stack_trace: str) -> str | None:
    """The innermost line of the user's in a printed stack."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    return next((_line(file, int(number)) for file, number in reversed(frames) if _is_users(file)), None)


def definition(kind: type) -> str | None:
    """Where a user's own layer defines `forward`: the line of its `def`, inside any decorators."""
    forward = inspect.unwrap(inspect.getattr_static(kind, "forward"))
    enclosed = (
        inspect.getclosurevars(forward).nonlocals.values()
        if inspect.isfunction(forward) and forward.__name__ != "forward"
        else ()
    )
    forward = next((f for f in enclosed if getattr(f, "__name__", None) == "forward"), forward)
    code: CodeType | None = getattr(inspect.unwrap(forward), "__code__", None)
    return _definition_line(code) if code and _is_users(code.co_filename) else None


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
