"""Makes a result fit for a public ticket. Each report starts here, so none can forget a field."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from divergence.report.text import elide, labelled, printable
from divergence.trace.result import Result

_LONGEST = 500  # cells of one string in the reports that people read
_NAME_FIELDS = ("layer", "layers", "other", "counterpart")
_PART = r"""[^\s/\\'"`<>|,;()\[\]{}]"""
_FOLDERS = rf"(?:{_PART}+(?: {_PART}+){{0,2}}[/\\]+)*"
_START = r"(?<![\w.)\]}/\\<~-])"
_URL = re.compile(rf"\b[a-z][a-z0-9+]{{1,15}}://(?:{_PART}*/)*({_PART}*)")
_HOME = re.compile(
    rf"{_START}(?:[A-Za-z]:)?(?:[/\\]+(?:\.\.|mnt|c|var|export|data|nfs))*[/\\]+(?:home|Users)[/\\]+"
    rf"{_PART}+(?: {_PART}+(?=[/\\]))?"
)
_ROOT = rf"(?:~\w*[/\\]|[A-Za-z]:[/\\]+|(?:\.\.[/\\])+|\\\\+(?={_PART}+\\)|/+(?={_PART}+(?: {_PART}+)?/))"
# Only inside quotes is a space taken for part of a folder's name.
_PATH = re.compile(rf"""(?<=['"]){_ROOT}{_FOLDERS}|{_START}{_ROOT}(?:{_PART}+[/\\]+)*""")
_LOGIN = re.compile(r"(?<![\w.-])[\w.-]+@[\w.-]+:(?=[/~])")


def _identity() -> re.Pattern[str]:
    """This user and host, where they cannot be ordinary words: a user may be called `max`."""
    host, home = platform.node(), os.path.expanduser("~")
    names = {os.environ.get("USER"), os.environ.get("USERNAME"), os.path.basename(home), host}
    either = "|".join(re.escape(name) for name in sorted(filter(None, names))) or "(?!)"
    forms = [rf"(?<![\w.-])(?:{either})(?=[/\\@])", rf"(?<=[/\\@])(?:{either})(?![\w.-])"]
    if re.search(r"[A-Za-z].*[\d.-]", host):
        forms.append(rf"(?<![\w.-]){re.escape(host)}(?![\w-])")
    return re.compile("|".join(forms))


def scrubber() -> Callable[[str, bool], str]:
    """Gives `scrub(text, is_name)`. A layer's name may look like a path, so it loses only a home."""
    identity, home = _identity(), os.path.expanduser("~").rstrip("/\\")
    own_home = re.compile(rf"{_START}{re.escape(home)}(?![\w.-])" if home else "(?!)")

    def scrub(text: str, is_name: bool) -> str:
        text = text if is_name else _LOGIN.sub("", _URL.sub(_last_part, text))
        text = _HOME.sub("~", own_home.sub("~", text))
        return text if is_name else identity.sub("...", _PATH.sub("", text))

    return scrub


def _last_part(url: re.Match[str]) -> str:
    return url[1].partition("?")[0] if url[0].count("/") > 2 else "..."


def _mapped(value: Any, change: Callable[[str, bool], str], is_name: bool = False) -> Any:
    if isinstance(value, str):
        return change(value, is_name)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        items = [_mapped(item, change, is_name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {change(key, False): _mapped(item, change) for key, item in value.items()}
    names = (field.name for field in dataclasses.fields(value) if field.init)
    return type(value)(
        **{name: _mapped(getattr(value, name), change, name in _NAME_FIELDS) for name in names}
    )


def public(result: Result) -> Result:
    """A copy in which no string holds a folder, user or host."""
    copy: Result = _mapped(result, cache(scrubber()))
    return copy


def readable(result: Result, encoding: str = "utf-8") -> Result:
    """`public`, with every string on one printable line of bounded length, and no layer called a number."""
    scrub = scrubber()

    @cache
    def change(text: str, is_name: bool) -> str:
        text = labelled(text) if is_name else text
        return elide(printable(scrub(text, is_name), encoding), _LONGEST)

    copy: Result = _mapped(result, change)
    return copy
