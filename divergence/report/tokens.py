"""The words for where two generations part. They show the two candidates, and none of the other text."""

from __future__ import annotations

from divergence.report import sides
from divergence.report.text import count, number, ordinal
from divergence.trace.generation import Parting
from divergence.trace.result import Result


def _labels(result: Result) -> list[str]:
    """The dtypes, where those are what sets the sides apart."""
    dtypes = [side.dtype or "" for side in result.header.sides]
    is_by_dtype = len(set(dtypes) - {""}) == 2 and not any(side.trace for side in result.header.sides)
    return dtypes if is_by_dtype else [sides.name(result, 0), sides.name(result, 1)]


def _subject(result: Result, parting: Parting) -> str:
    where = f" of row {parting.row}" if len(result.generation) > 1 else ""
    if any(each.generation for each in result.generation):
        where += f" in generation {parting.generation}"
    return f"The texts{where}"


def _sentence(result: Result, parting: Parting) -> str:
    if parting.tokens is None:
        return f"{_subject(result, parting)} have the same {count(parting.compared, 'new token')}"
    words = [f"'{text}'" for text in parting.texts] if parting.texts else [f"id {t}" for t in parting.tokens]
    choices = " or ".join(f"{word} ({label})" for word, label in zip(words, _labels(result)))
    place = ordinal((parting.first_difference or 0) + 1)
    return f"{_subject(result, parting)} part at the {place} new token: {choices}"


def _with_figures(result: Result, parting: Parting) -> str:
    if parting.tokens is None:
        return _sentence(result, parting)
    figures = [f"the logits are {number(parting.error)} apart"]
    if parting.margins[0] is not None:
        figures.insert(0, f"the first scores {parting.margins[0]:.2g} above the second there")
    return f"{_sentence(result, parting)}; {', and '.join(figures)}"


def _in_order(result: Result) -> list[Parting]:
    return sorted(result.generation, key=lambda p: (p.tokens is None, p.generation, p.first_difference or 0))


def rows(result: Result) -> list[str]:
    """Those that part come first, the earliest first."""
    return [_with_figures(result, parting) for parting in _in_order(result)]


def summary(result: Result) -> str:
    """Where the first row parts, or that none does."""
    if not result.generation:
        return ""
    if parted := sum(parting.tokens is not None for parting in result.generation):
        first = _sentence(result, _in_order(result)[0])
        return f"{first}; {parted} of {len(result.generation)} rows part" if parted > 1 else first
    same = count(sum(parting.compared for parting in result.generation), "new token")
    error = max(parting.error or 0.0 for parting in result.generation)
    return f"the same {same}" + (f"; the logits are up to {number(error)} apart" if error else "")
