"""Names the sides, and sets their environments next to each other."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from divergence.report.text import elide
from divergence.trace import traits
from divergence.trace.result import ChangedSetting, Result
from divergence.trace.schema import SideInfo

_MOST_SETTINGS = 4
_LONGEST_NAME = 60
_CLASS = re.compile(r" \([^()]*\)$")  # in "model.pt (Net)"
_NUMBERED = re.compile(r"\b(?P<on>on )?[Ss]ide (?P<side>[01])\b")
_UNUSED = "not used"
_WHEN_ABSENT = {"compile": "off", "ranks": "one process"}
_DEVICE_OF_FLAG = {"cuda": "cuda", "cudnn": "cuda", "mkldnn": "cpu"}


class Setting(NamedTuple):
    name: str
    values: tuple[str, ...]

    @property
    def differs(self) -> bool:
        return len(set(self.values) - {_UNUSED}) > 1


def info(result: Result, side: int | None) -> SideInfo | None:
    sides = result.header.sides
    return sides[side] if side is not None and 0 <= side < len(sides) else None


def distinct(result: Result) -> list[SideInfo]:
    """`repeat` stores its one side twice."""
    return result.header.sides[: 1 if result.header.command == "repeat" else 2]


def device_type(side: SideInfo) -> str:
    return side.spec.partition("+")[0].partition(":")[0]


def emulates(side: SideInfo | None) -> bool:
    return side is not None and side.settings.get("tf32") == "emulate"


def title(side: SideInfo) -> str:
    if side.backend and "backend=" not in side.spec:
        return f"{side.spec} ({side.backend})"
    return f"{side.spec} (TF32 emulation)" if emulates(side) else side.spec


def names(result: Result) -> list[str]:
    """What a reader knows each side as: its trace, its model or its device, whichever tells the two apart."""
    shown = distinct(result)
    if any(map(traits.is_dump, shown)):
        return ["the model", "the dump"]
    files = [side.trace or _CLASS.sub("", side.model or side.spec) for side in shown]
    ordinals = ["the first model", "the second model"] if all(side.model for side in shown) else []
    for found in (files, ordinals, [side.spec for side in shown]):
        if len(set(found)) == len(shown):
            return [elide(each, _LONGEST_NAME) for each in found]
    return ["side 0", "side 1"]


def name(result: Result, side: int) -> str:
    known = names(result)
    return known[side] if 0 <= side < len(known) else f"side {side}"


def at(result: Result, side: int) -> str:
    """The side's name after its preposition: on cuda, but in cloud.h5."""
    found, called = info(result, side), name(result, side)
    is_a_device = found is None or called in (found.spec, f"side {side}")
    return f"on {called}" if is_a_device else f"in {called}"


def titles(result: Result) -> list[str]:
    """Each side's name, and its device if the name does not say that."""
    found = []
    for called, side in zip(names(result), distinct(result)):
        if called == side.spec:
            found.append(title(side))
        else:
            found.append(called if traits.is_dump(side) else f"{called} on {title(side)}")
    return found


def with_names(result: Result) -> Result:
    """The diagnosis writes "side 0" and "side 1". People read their names."""

    def by_name(number: re.Match[str]) -> str:
        side = int(number["side"])
        return at(result, side) if number["on"] else name(result, side)

    def changed(text: str) -> str:
        return _NUMBERED.sub(by_name, text)

    if len(distinct(result)) < 2:
        return result
    return replace(
        result,
        header=replace(result.header, notes=list(map(changed, result.header.notes))),
        findings=[replace(found, detail=changed(found.detail)) for found in result.findings],
        unchecked=[replace(i, what=changed(i.what), reason=changed(i.reason)) for i in result.unchecked],
        notes=list(map(changed, result.notes)),
    )


def changed_settings(result: Result, changes: Sequence[ChangedSetting]) -> str:
    a, b, told = at(result, 0), at(result, 1), []
    for change in changes[:_MOST_SETTINGS]:
        told.append(f"{change.key} is {change.values[0]} {a} and {change.values[1]} {b} ({change.holder})")
        if change.rates:
            told[-1] += f", as if one were not resampled from {change.rates[0]:,} to {change.rates[1]:,} Hz"
    more = len(changes) - len(told)
    return "; ".join(told) + (f"; and {more} more" if more else "")


def bears_on(side: SideInfo, name: str) -> bool:
    """Torch has every backend's raw flags everywhere: cuDNN's say "tf32" on a CPU too."""
    backend, dot, _ = name.partition(".")
    return not dot or _DEVICE_OF_FLAG.get(backend) in (None, device_type(side))


def table(result: Result) -> list[Setting]:
    """What differs comes first. Within that, versions and hardware come before numeric settings."""
    shown = distinct(result)
    names = dict.fromkeys(
        n for side in shown for n in (*side.environment, *side.settings) if bears_on(side, n)
    )
    of_two_frameworks = len({side.backend for side in shown}) > 1
    settings = (
        Setting(name, tuple(_value(side, name, of_two_frameworks) for side in shown)) for name in names
    )
    return sorted(settings, key=lambda setting: not setting.differs)


def _value(side: SideInfo, name: str, of_two_frameworks: bool) -> str:
    lacking = _UNUSED if of_two_frameworks else _WHEN_ABSENT.get(name, "-")
    value = side.settings.get(name, side.environment.get(name, lacking)) if bears_on(side, name) else _UNUSED
    return "emulate (an emulation, not a GPU)" if (name, value) == ("tf32", "emulate") else value


def unstated_differences(result: Result) -> list[Setting]:
    """What differs beyond what the sides' own names say. The raw TF32 flags are summed up by `tf32`."""
    stated = {word.partition("=")[0] for side in distinct(result) for word in side.spec.split("+")[1:]}
    if any(map(traits.is_dump, distinct(result))):  # nothing is known of where that was made
        return []
    return [
        setting
        for setting in table(result)
        if setting.differs and setting.name not in stated and not setting.name.endswith("fp32_precision")
    ]
