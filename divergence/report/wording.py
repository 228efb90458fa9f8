"""The words for one finding. Every format takes them from here and adds only its own markup."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from divergence.numerics.measure import Difference
from divergence.report import advice, sides
from divergence.report.text import count, listed, number, ordinal, percent, whole
from divergence.terms import rank_list
from divergence.trace.result import Finding, Partners, Result
from divergence.trace.schema import Op, Stored

WORST_VALUES = 3  # the only elements of any tensor that a report may show
_PASSES = {
    "setup": "before the first layer", "forward": "forward pass", "backward": "backward pass",
    "optimizer": "optimizer step",
}  # fmt: skip
_NO_SIDE_IS_WRONG = ("inputs", "weights", "mode", "code", "random", "tie", "amplified", "tolerance")


class Fact(NamedTuple):
    label: str
    text: str
    code: bool = False  # to be set as code


@dataclass(frozen=True)
class FindingText:
    """A finding in words."""

    finding: Finding
    number: int  # its place in `Result.findings`, from 1
    layer: str  # the one to look at. For quantisation that is the costliest, not the first
    name: str  # that layer in words
    place: str  # what follows the name: its type, the pass, the call and the step
    cause: str  # with "confirmed" or "suspected"
    facts: tuple[Fact, ...]
    remedy: advice.Remedy

    @property
    def title(self) -> str:
        return self.name + self.place


def layer_name(layer: str, call: int = 0) -> str:
    return (layer or "the model") + (f" (call {call})" if call else "")


def pass_name(phase: str) -> str:
    return _PASSES.get(phase, phase)


def is_tf32(finding: Finding) -> bool:
    return finding.reason == "tf32"


def tf32_name(result: Result, finding: Finding) -> str:
    suspects = result.header.sides if finding.side is None else [sides.info(result, finding.side)]
    return "emulated TF32" if any(map(sides.emulates, suspects)) else "TF32"


def account(result: Result, position: int) -> FindingText:
    finding = result.findings[position]
    tf32 = tf32_name(result, finding)
    marks = [tf32] if is_tf32(finding) and tf32 not in finding.detail else []
    marks += ["confirmed" if finding.confirmed else "suspected", *(["allowed"] if finding.allowed else [])]
    cause = f"{finding.cause} ({', '.join(marks)})"
    shown = _as_shown(result, finding)
    facts = [
        Fact("Source", shown.source or (finding.op and finding.op.source) or "", code=True),
        Fact("Script", finding.script_line or "" if finding.script_line != finding.source else "", code=True),
        Fact("Paired", _paired(result, shown)),
        Fact("Cause", f"{cause}: {finding.detail}" if finding.detail else cause),
        Fact("Settings", sides.changed_settings(result, advice.settings_behind(result, finding))),
        Fact("Between", between_calls(finding)),
        Fact("Layers", _layers(finding)),
        Fact("Op", signature(finding.op) if finding.op else "", code=True),
        Fact("At fault", _wrong(result, finding)),
        Fact("Pattern", _where(finding)),
        *_figures(result, shown),
        Fact("Effect", "" if _fix_was_measured(finding) else cost(finding)),
    ]
    root = "the model's own code" if finding.phase in ("forward", "backward") else "the model"
    return FindingText(
        finding, position + 1, shown.layer, shown.layer or root, _place(result, shown), cause,
        tuple(fact for fact in facts if fact.text), advice.remedy(result, finding),
    )  # fmt: skip


def _fix_was_measured(finding: Finding) -> bool:
    """Then its text gives the error before and after, and a second pair of figures would only confuse."""
    return finding.fix is not None and finding.fix.after < finding.fix.before / 2


def _figures(result: Result, finding: Finding) -> list[Fact]:
    """A finding that measured no tensor, as for another mode, takes them from its layer's output."""
    error, distance = _error(result, finding), ulp(finding.difference) if finding.difference else ""
    place = finding.layer, finding.call, "forward"
    row = next((row for row in result.rows if (row.layer, row.call, row.phase) == place), None)
    if row and row.built_up and finding.step == result.shown_step and finding.phase in ("setup", "forward"):
        error = error or f"{number(row.built_up)} relative in its output"
        if row.ulp and not distance and finding.cause != "tie":
            distance = f"{ulp(Difference(ulp=row.ulp))}, in its output"
    return [Fact("Error", error), Fact("ULP", distance)]


def _as_shown(result: Result, finding: Finding) -> Finding:
    """Quantisation is one finding at its first layer. What matters is the costliest one, and the outputs."""
    if not advice.is_quantisation(finding):
        return finding
    if worst := max(result.outputs, key=lambda output: output.difference.rel, default=None):
        finding = replace(finding, difference=worst.difference, tensor="the model's output", limit=None)
    layer = next((each.layer for each in result.ranking if each.layer in finding.layers), finding.layer)
    kind = next((row.type for row in result.rows if row.layer == layer), "")
    source = next((each.source for each in result.pairing if each.layer == layer), None)
    return finding if layer == finding.layer else replace(finding, layer=layer, type=kind, source=source)


def partners(result: Result) -> dict[str, Partners]:
    """With two models, each layer's counterpart, by the first model's name for it."""
    return {each.layer: each for each in result.pairing}


def _paired(result: Result, finding: Finding) -> str:
    pair = partners(result).get(finding.layer)
    if pair is None or (pair.other, pair.other_source) == (pair.layer, pair.source):
        return ""
    if finding.counterpart not in (None, pair.other):
        return ""
    source = f", at {pair.other_source}" if pair.other_source else ""
    return f"with {pair.other} {sides.at(result, 1)}{source}"


def _place(result: Result, finding: Finding) -> str:
    words = [f" ({finding.type})" if finding.type else ""]
    if finding.call:
        words.append(f"call {finding.call}")
    if finding.phase != "setup":
        words.append(pass_name(finding.phase))
    if result.header.generate:
        words.append(f"for the {ordinal(finding.step + 1)} new token")
    elif finding.step or result.curves or result.header.training:
        words.append(f"step {finding.step}")
    if finding.part and finding.phase != "optimizer":
        words.append(f"the script's call {finding.part}")
    if finding.model and finding.model != result.header.model:
        words.append(f"of {finding.model}")
    if result.header.world_size > 1:
        words.append(rank_list(finding.ranks or [finding.rank]))
    return ", ".join(words)


def between_calls(finding: Finding) -> str:
    if finding.agreed_until is None:
        return ""
    place = finding.agreed_until.partition(": ")[0]
    before = f"the call before, at {place}," if place else "the call before"
    return f"{before} agreed, so the code between the two calls differs, or the data that it reads"


def _layers(finding: Finding) -> str:
    if len(finding.layers) < 2 or advice.is_quantisation(finding):  # those are ranked
        return ""
    return f"{len(finding.layers):,} with this cause: {listed([layer_name(n) for n in finding.layers], 8)}"


def relative(difference: Difference) -> str:
    """A difference as one short figure."""
    if difference.mismatched:
        return "shapes differ"
    if difference.nonfinite:
        return "inf or NaN"
    return ("about " if difference.estimated else "") + number(difference.rel)


def amount(difference: Difference) -> str:
    if difference.mismatched:
        return "the shapes or kinds differ"
    if difference.nonfinite:
        elements = "" if difference.estimated else f" ({count(difference.nonfinite, 'element')})"
        return f"unmatched inf or NaN{elements}"
    if difference.identical:
        return "identical"
    return f"{relative(difference)} relative" + (" (estimated)" if difference.estimated else "")


def ulp(difference: Difference) -> str:
    if (found := difference.ulp) is None:
        return ""
    figures = f"median {whole(found.median)}, p99 {whole(found.p99)}, max {whole(found.max)}"
    return f"{figures} in {found.dtype}" + (
        ", where both sides have a number" if difference.nonfinite else ""
    )


def _error(result: Result, finding: Finding) -> str:
    difference, limit = finding.difference, finding.limit
    if difference is None:
        return f"in {finding.tensor}" if finding.tensor else ""
    if finding.reason == "tie":  # the figures are the picked values'
        apart = f"{amount(difference)} apart" if difference.rel else "equal"
        return f"{finding.tensor or 'the indices'} differ; the values that they pick are {apart}"
    text = amount(difference) + (f" in {finding.tensor}" if finding.tensor else "")
    text += ", against float64" if finding.against_float64 else ""
    if result.tolerance and difference.violates:
        return f"{text}; it breaks {result.tolerance}"
    if limit is None or not math.isfinite(difference.rel):
        return text
    if finding.cause == "amplified":
        return f"{text}; the outputs' limit is {number(limit.rel)}"
    if finding.reason == "wrong_scales":
        return f"{text}; its bit width explains {number(limit.rel)}"
    text += f"; rounding explains up to {number(limit.rel)}"
    if difference.gap <= limit.rel and difference.worst > limit.worst:
        text += f"; the worst element is off by {number(difference.worst)}, limit {number(limit.worst)}"
    elif difference.gap <= limit.rel and difference.row > limit.row > 0:
        text += f"; the worst row is off by {number(difference.row)}, limit {number(limit.row)}"
    elif difference.gap <= limit.rel and difference.lean > limit.lean > 0:
        text += f"; all values are scaled by {number(difference.lean)}, limit {number(limit.lean)}"
    return text


def _wrong(result: Result, finding: Finding) -> str:
    side = finding.side
    is_expected = advice.is_quantisation(finding) or (is_tf32(finding) and side is not None)
    is_nobodys = is_expected or (side is None and finding.cause in _NO_SIDE_IS_WRONG)
    if len(sides.distinct(result)) == 1 or is_nobodys:
        return ""
    errors = {n: error for n, error in enumerate(finding.errors) if error is not None}
    if side is None:
        known = [f"{sides.name(result, n)} is {number(error)}" for n, error in errors.items()]
        return "nothing shows which side" + (f"; from float64, {' and '.join(known)}" if known else "")
    text = sides.name(result, side)
    if side in errors and not finding.against_float64:
        is_finite = math.isfinite(errors[side])
        text += f" is {number(errors[side])} from the float64 result" if is_finite else " gives inf or NaN"
        if 1 - side in errors:
            other = f"{sides.name(result, 1 - side)} is {number(errors[1 - side])}"
            text += f"; {other}" if is_finite else f"; {other} from the float64 result"
    return text


def tensor(stored: Stored) -> str:
    """Strides are given only where the tensor is not contiguous."""
    shape = f"{stored.dtype}[{','.join(map(str, stored.shape[:12]))}]"
    return shape if stored.strides is None else f"{shape} strides ({','.join(map(str, stored.strides[:12]))})"


def _argument(op: Op, value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(_argument(op, item) for item in value[:6])}{',...' if len(value) > 6 else ''}]"
    if not isinstance(value, dict):
        return str(value)
    position = value.get("tensor")
    if isinstance(position, int) and 0 <= position < len(op.operands):
        return tensor(op.operands[position])
    return str(value.get("torch", value.get("float", "?")))


def signature(op: Op) -> str:
    """Tensors first, so that a narrow screen loses only the plain arguments."""
    given = {name: value for name, value in op.arguments.items() if value is not None}
    names = sorted(given, key=lambda name: "'tensor'" not in str(given[name]))
    words = [f"{name}={_argument(op, given[name])}" for name in names] or [tensor(t) for t in op.operands]
    return f"{op.name}({listed(words, 16)})" if words else op.name


def value_names(result: Result, finding: Finding) -> tuple[str, str]:
    """Whose values a pattern's pairs hold."""
    if finding.against_float64:
        return "float64", "here" if finding.side is None else sides.name(result, finding.side)
    if result.header.command == "repeat":
        return "one run", "another"
    return sides.name(result, 0), sides.name(result, 1)


def values(pair: tuple[float, float]) -> tuple[str, str]:
    """With as many digits as it takes to tell them apart."""
    a, b = pair
    digits = next((n + 1 for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _where(finding: Finding) -> str:
    if finding.pattern is None:
        return ""
    if not finding.pattern.worst:
        return finding.pattern.text
    worst = finding.pattern.worst[0]
    a, b = values(worst.values)
    index = "" if finding.pattern.wrong == 1 else f"; worst at [{','.join(map(str, worst.index[:12]))}]"
    if finding.against_float64 or finding.side == 1:
        return f"{finding.pattern.text}{index}: {b}, not {a}"
    return f"{finding.pattern.text}{index}: {a}{', not' if finding.side == 0 else ' vs'} {b}"


def removed(finding: Finding) -> float | None:
    """The share of the free-running error that goes when this finding alone is repaired."""
    if finding.cost is None or finding.cost.of == "alone":
        return None
    if not finding.cost.before > 0 or not math.isfinite(finding.cost.after):
        return None
    return min(1.0, max(0.0, 1 - finding.cost.after / finding.cost.before))


def cost(finding: Finding) -> str:
    if finding.cost is None:
        return ""
    before, after, share = finding.cost.before, finding.cost.after, removed(finding)
    if finding.cost.of == "alone":
        return f"by itself it moves the outputs by {number(before)}"
    what = "output" if finding.cost.of == "outputs" else "gradient"
    layer = "these layers" if len(finding.layers) > 1 else "this layer"
    if before == 0:
        return f"none: it does not reach the {finding.cost.of}"
    if share is None:
        return f"with only {layer} fixed, the {finding.cost.of} still hold inf or NaN"
    if math.isinf(before):
        return f"fixing {layer} clears the inf or NaN, and leaves the {what} error at {number(after)}"
    return f"fixing {layer} takes the {what} error from {number(before)} to {number(after)}"


def brief(result: Result, told: FindingText) -> str:
    """One line, for a finding that another has pushed aside."""
    finding, share = told.finding, removed(told.finding)
    many = f"{len(finding.layers):,} layers, such as " if len(finding.layers) > 1 else ""
    what = tf32_name(result, finding) if is_tf32(finding) else finding.cause
    what = f"{'allowed ' if finding.allowed else ''}{'' if finding.confirmed else 'suspected '}{what}"
    words = [f"{what} in {many}{told.name}"]
    words += [] if finding.phase == "setup" else [pass_name(finding.phase).removesuffix(" pass")]
    words += [f"step {finding.step}"] if finding.step else []
    if finding.cost and share is not None:
        words.append(f"{percent(share)} of the {finding.cost.of.removesuffix('s')} error")
    elif finding.cost and finding.cost.of == "alone":
        words.append(f"{number(finding.cost.before)} at the outputs")
    elif finding.difference:
        words.append(relative(finding.difference))
    return ", ".join(words)
