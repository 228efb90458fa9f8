"""The settings in which two sides' models, tokenizers, processors and schedulers differ.

Most of them act on tensors, which are compared themselves, so they only explain a difference. A label map
and a few others act after the model's last layer, so there a difference is a finding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from divergence.reasons import Reason
from divergence.terms import LABEL_IDS, LABEL_MAP, OF_A_CALL, OF_A_MODEL, SEEN_IN_USE, SOUND_LENGTH
from divergence.trace import traits
from divergence.trace.result import ChangedSetting, Finding
from divergence.trace.schema import SideInfo

_NOT_GIVEN = "not given"
# Each with the value that does the same as None.
_AFTER_THE_MODEL = {"problem_type": "'single_label_classification'", "truncate_dim": "None"}
_RATES = (48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 11_025, 8_000)


def other_versions(sides: Sequence[SideInfo]) -> list[str]:
    """Of the libraries that define the model's layers, in words."""
    a, b = (traits.model_libraries(side) for side in (sides[0], sides[-1]))
    return [
        f"{name} {a[name]} on side 0 and {b[name]} on side 1" for name in b if a.get(name, b[name]) != b[name]
    ]


def changes(sides: Sequence[SideInfo]) -> list[ChangedSetting]:
    """Those around the model come first. A key that one side lacks comes from its library's version."""
    a, b = sides[0].configuration, sides[-1].configuration
    found: dict[tuple[str, str, str], ChangedSetting] = {}
    has_other_defaults = bool(other_versions(sides))  # one version writes down what the other leaves unset
    for holder in sorted((name for name in b if name in a), key=lambda name: name.startswith(OF_A_MODEL)):
        were_seen = SEEN_IN_USE in a[holder] and SEEN_IN_USE in b[holder]
        first, second = _with_moved_keys(a[holder], b[holder]), _with_moved_keys(b[holder], a[holder])
        for key in {**first, **second}:
            absent = _NOT_GIVEN if were_seen and key.startswith(OF_A_CALL) else None
            mine, theirs = first.get(key, absent), second.get(key, absent)
            if has_other_defaults and "None" in (mine, theirs):
                continue
            if mine and theirs and mine != theirs and key not in (LABEL_MAP, LABEL_IDS):
                rates = (
                    _rates(mine, theirs, b[holder].get("sampling_rate", "")) if key == SOUND_LENGTH else None
                )
                change = ChangedSetting(holder, key, (mine, theirs), rates)
                # A configuration may be held again inside another.
                found.setdefault((key.rpartition(".")[2], mine, theirs), change)
    return list(found.values())


def _with_moved_keys(own: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    """A version may move a key into a group. Its value then counts under the key's short name too."""
    moved = {key.rpartition(".")[2]: value for key, value in own.items() if "_config." not in key}
    return own | {key: value for key, value in moved.items() if key in other and key not in own}


def _rates(length: str, other_length: str, wanted: str) -> tuple[int, int] | None:
    """If one sound has the other's duration at a usual rate: that rate, and the one that is wanted."""
    words = [text.partition(",")[0] for text in (length, other_length, wanted)]
    if not all(word.isdecimal() and int(word) for word in words):
        return None
    a, b, rate = map(int, words)
    fits = (
        own for ratio in (b / a, a / b) for own in _RATES if math.isclose(own, ratio * rate, rel_tol=1e-3)
    )
    return next(((own, rate) for own in fits if own != rate), None)


def after_the_model(sides: Sequence[SideInfo], script_line: str | None) -> list[Finding]:
    a, b, found = sides[0].configuration, sides[-1].configuration, []
    for holder in (name for name in b if name in a and name.startswith(OF_A_MODEL)):
        for reason, detail in _other_uses_of_the_outputs(a[holder], b[holder]):
            finding = Finding("", 0, "setup", reason, confirmed=True, detail=detail, source=script_line)
            found.append(replace(finding, type=holder.removeprefix(OF_A_MODEL), script_line=script_line))
    return found


def _other_uses_of_the_outputs(a: dict[str, str], b: dict[str, str]) -> Iterator[tuple[Reason, str]]:
    for key in (LABEL_MAP, LABEL_IDS):
        mine, theirs = a.get(key, "").split(), b.get(key, "").split()
        # Many models leave label2id at its default, so only another order of it counts.
        if mine and theirs and mine != theirs and (key == LABEL_MAP or sorted(mine) == sorted(theirs)):
            yield "label_map", f"{key} {_how_labels_differ(mine, theirs)}"
            break
    for key, like_none in _AFTER_THE_MODEL.items():
        values = [side.get(key, "None").replace(like_none, "None") for side in (a, b)]
        if key in a and key in b and values[0] != values[1]:
            yield "output_settings", f"{key} is {a[key]} on side 0 and {b[key]} on side 1"


def _how_labels_differ(a: list[str], b: list[str]) -> str:
    """A label may be private, so a trace has only its digest."""
    if len(a) != len(b):
        return f"has {len(a)} labels on side 0 and {len(b)} on side 1"
    other = [number for number in range(len(a)) if a[number] != b[number]]
    if sorted(a) == sorted(b):
        moved = f"side 0's class {other[0]} is side 1's class {b.index(a[other[0]])}"
        return f"has the same labels in another order: {moved}"
    return f"gives other names to {len(other)} of the {len(a)} classes, first to class {other[0]}"
