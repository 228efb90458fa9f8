"""Names the sides, and sets their environments next to each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from divergence.trace import traits
from divergence.trace.result import ChangedSetting, Result
from divergence.trace.schema import SideInfo

_MOST_SETTINGS = 4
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


def named(result: Result, side: int) -> str:
    found = info(result, side)
    if found is None:
        return f"side {side}"
    return found.spec if len(distinct(result)) == 1 else f"side {side} ({found.spec})"


def changed_settings(result: Result, changes: Sequence[ChangedSetting]) -> str:
    places = [f"in {side.trace}" if side.trace else f"on side {n}" for n, side in enumerate(distinct(result))]
    a, b = places if len(set(places)) == 2 else ("on side 0", "on side 1")
    told = []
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
