"""Takes secrets, folders, users and hosts out of a string: by name where known, else by form."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence

from divergence.report.privacy import command_lines
from divergence.report.privacy.command_lines import HIDDEN, file_name
from divergence.sides.layers import names_a_side
from divergence.sides.private_values import is_secret_name

_PART = r"""[^\s/\\'"`<>|,;()\[\]{}]"""
_START = r"(?<![\w.)\]}/\\<~-])"
_SUFFIX = r"\.[A-Za-z]\w*"
_URL = re.compile(rf"\b[a-z][a-z0-9+]{{1,15}}://(?:{_PART}*/)*({_PART}*)")
_LOGIN = re.compile(r"(?<![\w.-])[\w.-]+@[\w.-]+:(?=[/~])")
_HOME = re.compile(
    rf"{_START}(?:[A-Za-z]:)?(?:[/\\]+(?:\.\.|mnt|c|var|export|data|nfs))*[/\\]+(?:home|Users)[/\\]+"
    rf"{_PART}+(?: {_PART}+(?=[/\\]))?"
)
_ROOT = r"(?:~\w*[/\\]|[A-Za-z]:[/\\]|\.\.?[/\\]|\\\\+(?=\w[\w.$-]+\\)|/+(?=[^\s/'\"]))"
# A folder's name may hold anything, so a path runs to the last slash before the next path or the line's end.
_ROOTED_PATH = re.compile(rf"""{_START}{_ROOT}(?:(?:(?![\s'"=]{_ROOT}).)*[/\\])?({_PART}*)""")
_DIVISION = re.compile(rf"/+(?!/|{_PART}+(?: {_PART}+)?/)")  # as in the line of code `a /b + c/d`
_QUOTED = re.compile(r"""((?<!\w)[rfb]{0,2}(['"]))(.*?)(\2(?!\w)|$)""")
_RELATIVE_PATH = re.compile(rf"(?<!{_PART})(?:{_PART}+[/\\]+)+(?={_PART}*{_SUFFIX})")
_ERROR = re.compile(r"\b[A-Z]\w+: ")  # after an exception's name come words that are not ours
_NEVER = "(?!)"


def has_suffix(name: str) -> bool:
    """Whether this is a file's name, as far as its form tells. It may be followed by `:name` or a line."""
    return bool(re.search(rf"{_SUFFIX}(?:[:.]\S*)?$", name))


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, and also takes each as `repr` spells it."""
    spellings = {spelling for text in texts for spelling in (text, repr(text)[1:-1], ascii(text)[1:-1])}
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or _NEVER


def _folders(path: str) -> Iterator[str]:
    """Those that a path goes through, as it was given and as a library may spell it."""
    whole = os.path.abspath(os.path.expanduser(path)) if path.isprintable() else path
    for spelling in {path, os.path.normpath(path), whole}:
        starts = (spelling[: slash.start()] for slash in re.finditer(r"[/\\]+", spelling))
        yield from (start for start in starts if re.search(r"\w", start[2:] if ":" in start[:2] else start))


def _is_distinctive(name: str, value: str) -> bool:
    """Whether a value can be taken out of any string, because no word of ours or layer's name is like it."""
    if is_secret_name(name) and len(value) >= 6:
        return not value.isalpha() and not names_a_side(value)
    return bool(re.fullmatch(r"[\w+/=-]{16,}", value)) and sum(map(str.isdigit, value)) >= 4


def _identity() -> re.Pattern[str]:
    """This user and host, where they cannot be ordinary words: a user may be called `max`."""
    host, home = platform.node(), os.path.expanduser("~")
    names = {os.environ.get("USER"), os.environ.get("USERNAME"), os.path.basename(home), host}
    either = _any_of(filter(None, names))
    forms = [rf"(?<![\w.-])(?:{either})(?=[/\\@])", rf"(?<=[/\\@])(?:{either})(?![\w.-])"]
    if re.search(r"[A-Za-z].*[\d.-]", host):
        forms.append(rf"(?<![\w.-]){re.escape(host)}(?![\w-])")
    return re.compile("|".join(forms))


class Scrubber:
    """It knows the arguments and the folders among `words`, which are those of a command."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        values = [(name, value) for name, value in command_lines.private_values(words) if value != HIDDEN]
        self._distinctive = re.compile(
            _any_of(value for name, value in values if _is_distinctive(name, value))
        )
        self._values = re.compile(rf"(?<!\w)(?:{_any_of(v for _, v in values if len(v) > 2)})(?!\w)")
        folders = {folder for path in command_lines.paths(words) for folder in _folders(path)}
        # One word alone, such as `data`, is only a folder on the way to a file.
        single = {folder for folder in folders if folder.isidentifier()}
        alone, longer = rf"(?:{_any_of(single)})(?=[/\\]\S*{_SUFFIX})", _any_of(folders - single)
        self._folders = re.compile(rf"{_START}(?:(?:{longer})(?![\w-])|{alone})")
        home = os.path.expanduser("~").rstrip("/\\")
        self._own_home = re.compile(rf"{_START}{re.escape(home)}(?![\w.-])" if home else _NEVER)
        self._identity = _identity()

    def secrets(self, text: str) -> str:
        return self._distinctive.sub(HIDDEN, text)

    def name(self, text: str) -> str:
        """A layer's name may look like a path, so it loses only a home."""
        return _HOME.sub("~", self._own_home.sub("~", self.secrets(text)))

    def text(self, text: str) -> str:
        error = _ERROR.search(text)
        ours, message = (text[: error.end()], text[error.end() :]) if error else (text, "")
        message = self._without_folders(self._values.sub(HIDDEN, message), is_message=True)
        return self._without_folders(ours, is_message=False) + message

    def _without_folders(self, text: str, is_message: bool) -> str:
        def last_part(path: re.Match[str]) -> str:
            if is_message:
                return path[1] if has_suffix(path[1]) else HIDDEN  # it may end in a folder
            return path[0] if _DIVISION.match(path[0]) else path[1]

        text = _LOGIN.sub("", _URL.sub(_last_part_of_url, text))
        # A known folder becomes a plain root, so that whatever follows it is seen to be a path.
        text = self.name(self._folders.sub(f"~/{HIDDEN}", text))
        text = _ROOTED_PATH.sub(last_part, _QUOTED.sub(_quoted_file_name, text))
        return self._identity.sub(HIDDEN, _RELATIVE_PATH.sub("", text) if is_message else text)


def _last_part_of_url(url: re.Match[str]) -> str:
    return url[1].partition("?")[0] if url[0].count("/") > 2 else HIDDEN


def _quoted_file_name(quoted: re.Match[str]) -> str:
    """A backslash alone is more likely an escape."""
    opening, _, content, closing = quoted.groups()
    name = file_name(content)
    is_path = "/" in content or re.match(_ROOT, content) or has_suffix(name)
    if not (is_path and re.search(r"\w", content)):
        return quoted[0]
    return opening + (name if has_suffix(name) else HIDDEN) + closing
