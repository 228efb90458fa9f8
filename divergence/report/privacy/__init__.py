"""Makes a result fit for a public ticket. Each report starts here, so none can forget a field.

A result may come from an earlier release, which stored more, so nothing here relies on `storing`.
"""

from __future__ import annotations

import re
from functools import cache

from divergence.report import sides
from divergence.report.privacy.command_lines import file_name, public_command, words_of
from divergence.report.privacy.fields import TRAINING_FILES, Change, mapped
from divergence.report.privacy.scrubber import Scrubber, has_suffix
from divergence.report.text import elide, labelled, printable
from divergence.sides.private_values import folder_in_words, is_secret_name, without_private_text
from divergence.trace.result import Result
from divergence.trace.schema import Header

_LONGEST = 500  # cells of one string in the reports that people read
_NAME_FIELDS = ("layer", "layers", "other", "counterpart", "stretch")
# The name in a description such as "model.pt (Net)", which may be one of two.
_SAVED_MODEL = re.compile(r"(?:^|(?<= and ))((?:(?! and ).)+?)(?= \([\w .]+\)(?:$| and |\.))")
_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OTHER_OPTION = re.compile(r"(\S+) is ([^;]+?) on side 0 and ([^;]+?) on side 1")


def _model_folders(header: Header) -> list[str]:
    """Earlier releases called a Hugging Face model or a SavedModel by its folder's name."""
    if "SavedModel" not in header.model and not any("transformers" in s.environment for s in header.sides):
        return []
    return [
        name
        for name in _SAVED_MODEL.findall(header.model)
        if not (has_suffix(name) or _MODEL_ID.fullmatch(name) or re.fullmatch(r"folder \w{4}", name))
    ]


def _public_option(option: re.Match[str]) -> str:
    name = option[1]
    return f"{name} differs" if is_secret_name(name) else without_private_text(option[0])


def _public_strings(result: Result) -> Change:
    header = result.header
    words = words_of(header.command_line)
    ids = [name for name in _SAVED_MODEL.findall(header.model) if _MODEL_ID.fullmatch(name)]
    known = [*words, *words_of(result.next_command), result.path or ""]
    scrubber = Scrubber([word for word in known if word not in ids])
    folder_names = _model_folders(header)
    folders = [word for word in words if file_name(word) in folder_names]

    def change(text: str, field: str) -> str:
        if field in _NAME_FIELDS:
            return scrubber.name(text)
        if field in ("command_line", "next_command") and words_of(text):
            return scrubber.name(public_command(words_of(text), ids, folders))
        if field in ("path", *TRAINING_FILES):
            return scrubber.secrets(file_name(text))
        if field == "model":
            text = _SAVED_MODEL.sub(lambda m: folder_in_words(m[1]) if m[1] in folder_names else m[1], text)
        if field == "detail":
            text = _OTHER_OPTION.sub(_public_option, text)
        return scrubber.text(text)

    return change


def public(result: Result) -> Result:
    """A copy in which no string holds a secret, folder, user or host."""
    copy: Result = mapped(result, cache(_public_strings(result)))
    return copy


def readable(result: Result, encoding: str = "utf-8") -> Result:
    """`public`, with every string on one printable line of bounded length, no layer called a number,
    and the sides called by their names.
    """
    made_public = _public_strings(result)

    @cache
    def change(text: str, field: str) -> str:
        text = labelled(text) if field in _NAME_FIELDS else text
        return elide(printable(made_public(text, field), encoding), _LONGEST)

    return sides.with_names(mapped(result, change))
