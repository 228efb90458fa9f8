"""The words for where two generations part. They show the two candidates, and none of the other text."""

from __future__ import annotations

from divergence.report.text import count, number
from divergence.trace.generation import Parting
from divergence.trace.result import Result


def _row(parting: Parting, has_several: bool) -> str:
    where = f"row {parting.row}" + (f" of generation {parting.generation}" if has_several else "")
    if parting.tokens is None:
        return f"{where} has the same {count(parting.compared, 'token')}"
    a, b = (f'"{text}"' for text in parting.texts) if parting.texts else (f"id {t}" for t in parting.tokens)
    margin = "over the next few" if parting.margins[0] is None else f"{parting.margins[0]:.2g}"
    return (
        f"{where} parts at token {parting.first_difference}{', a tie' * parting.is_tie}: "
        f"{a} on side 0, {b} on side 1; margin {margin}, logits {number(parting.error)} apart"
    )


def _in_order(result: Result) -> list[Parting]:
    return sorted(result.generation, key=lambda p: (p.tokens is None, p.generation, p.first_difference or 0))


def rows(result: Result) -> list[str]:
    """Those that part come first, the earliest first."""
    has_several = any(parting.generation for parting in result.generation)
    return [_row(parting, has_several) for parting in _in_order(result)]


def summary(result: Result) -> str:
    if not result.generation:
        return ""
    if parted := sum(parting.tokens is not None for parting in result.generation):
        others = f" ({parted} of {count(len(result.generation), 'row')} part)" * (len(result.generation) > 1)
        return rows(result)[0] + others
    same = count(sum(parting.compared for parting in result.generation), "token")
    error = max(parting.error or 0.0 for parting in result.generation)
    return f"the same {same}" + (f"; the logits are up to {number(error)} apart" if error else "")
