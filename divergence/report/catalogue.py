"""The table of `divergence check`, for every format."""

from __future__ import annotations

from typing import NamedTuple

from divergence.report.text import count
from divergence.trace.result import Checked, CheckStatus, Result

# From the worst to the best.
_WORDS: dict[CheckStatus, str] = {
    "wrong": "WRONG", "inexact": "inexact", "unclear": "unclear", "tf32": "TF32", "lacking": "lacking",
    "right": "right",
}  # fmt: skip
_IN_A_SUMMARY: dict[CheckStatus, str] = {**_WORDS, "wrong": "wrong", "tf32": "in TF32"}


class Table(NamedTuple):
    heading: list[str]
    rows: list[list[str]]  # the worst first
    right: int  # how many of the last rows are right in every dtype


def _cell(checked: Checked | None) -> str:
    if checked is None:
        return "-"
    word = (
        "partly lacking"
        if checked.status == "lacking" and checked.share is not None
        else _WORDS[checked.status]
    )
    return word if not checked.varies else "varies" if checked.status == "right" else f"{word}, varies"


def _rank(checked: Checked) -> float:
    rank = list(_WORDS).index(checked.status)
    return min(rank, 0.5) if checked.varies else rank


def table(result: Result) -> Table:
    dtypes = list(dict.fromkeys(each.dtype for each in result.checked))
    by_name: dict[str, dict[str, Checked]] = {}
    for each in result.checked:
        by_name.setdefault(each.name, {})[each.dtype] = each
    rows, right = [], 0
    for name, own in sorted(by_name.items(), key=lambda item: min(map(_rank, item[1].values()))):
        cures = dict.fromkeys(each.cure or "no switch" for each in own.values() if each.varies)
        rows.append([name, *(_cell(own.get(dtype)) for dtype in dtypes), ", ".join(cures)])
        right += all(each.status == "right" and not each.varies for each in own.values())
    return Table(["Entry", *dtypes, "Repeats with"], rows, right)


def summary(result: Result) -> str:
    """As in "of 420 checks, 400 right, 12 in TF32, 8 lacking; 3 vary from run to run"."""
    statuses = [each.status for each in result.checked]
    parts = [
        f"{statuses.count(status)} {word}" for status, word in _IN_A_SUMMARY.items() if status in statuses
    ]
    varying = sum(each.varies for each in result.checked)
    ending = f"; {varying} {'varies' if varying == 1 else 'vary'} from run to run" if varying else ""
    return f"of {count(len(statuses), 'check')}, {', '.join(parts)}{ending}"


def nearest(result: Result) -> str:
    right = [each for each in result.checked if each.status == "right" and each.share]
    if not right:
        return ""
    closest = max(right, key=lambda each: each.share or 0.0)
    return f"{closest.name} in {closest.dtype} takes {closest.share:.0%} of its limit"
