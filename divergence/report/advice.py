"""What to do about a finding: the switch that was seen to work, and advice for its cause."""

from __future__ import annotations

import math
from typing import NamedTuple

from divergence.fixes import Fix, python_lines, unquantised_lines
from divergence.reasons import MEANINGS
from divergence.report import sides
from divergence.report.text import listed, number, percent, unlabelled
from divergence.spec import KERAS_BACKENDS
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Experiment, SideInfo

_UNCONFIRMED = (
    "Which side is right is not confirmed: check this by hand before you change kernels or report it."
)
_MOST_KEPT = 8
_TF32 = "If TF32's error is acceptable, pass --allow precision."


class Remedy(NamedTuple):
    text: str  # ends in a colon when there are lines
    lines: tuple[str, ...] = ()  # Python to paste
    switch: str | None = None  # set only if it was seen to work
    advice: str = ""  # what else there is to do


def _advice(result: Result, finding: Finding) -> str:
    meaning = MEANINGS[finding.reason]
    if finding.reason == "kernel" and not finding.confirmed:
        return _UNCONFIRMED
    if finding.reason == "tie" and finding.confirmed:
        return f"Neither side is wrong. {meaning.advice}"
    is_keras = any(side.backend in KERAS_BACKENDS for side in result.header.sides)
    return meaning.keras_advice if is_keras and meaning.keras_advice else meaning.advice


def _lines(switch: str, side: SideInfo | None) -> tuple[str, ...]:
    # An emulation stands for an NVIDIA GPU, so those are the flags that its user needs.
    device = "cuda" if sides.emulates(side) and switch == "tf32=off" else side and sides.device_type(side)
    return tuple(python_lines(switch, device or "cpu", side.backend if side else None))


def _offer(text: str, lines: tuple[str, ...], switch: str | None, advice: str) -> Remedy:
    return Remedy(text + (":" if lines else "."), lines, switch, advice)


def remedy(result: Result, finding: Finding) -> Remedy:
    if result.repeats and result.repeats.remedy and finding.cause == "nondeterministic":
        switch, slowdown = "+".join(result.repeats.remedy), result.repeats.slowdown
        price = "" if slowdown is None else f", at {slowdown:.2f} times the run time"
        lines = _lines(switch, sides.info(result, 0))
        return _offer(f"{switch} made the runs identical{price}", lines, switch, "")
    if is_quantisation(finding):
        return _kept_in_floating_point(result, finding)
    if finding.fix:
        return _tried_on_the_model(result, finding, finding.fix)
    if cures := [experiment for experiment in finding.experiments if experiment.fixed]:
        return _cured(result, finding, cures)
    side = sides.info(result, finding.side)
    if finding.reason == "tf32" and side and side.settings.get("tf32") == "off":
        text = "The TF32 flags are already off there, so a library, kernel or driver shortens the values."
        return Remedy(text, advice=_advice(result, finding))
    if finding.reason == "tf32":
        return _offer("Turn TF32 off (not tried here)", _lines("tf32=off", side), None, _TF32)
    if finding.cause == "nondeterministic" and not (result.repeats and result.repeats.tried):
        return Remedy("Run `divergence repeat` on that side: it finds the fewest settings that stop this.")
    tried = [e.switch for e in experiments(result, finding) if e.error is not None or not e.note]
    failed = f"No switch removes it ({len(tried)} tried). " if tried else ""
    return Remedy(failed + _advice(result, finding))


def is_quantisation(finding: Finding) -> bool:
    return finding.reason == "quantised"


def _kept_in_floating_point(result: Result, finding: Finding) -> Remedy:
    """The fewest layers that make half of the error, whose squares add up as independent errors do."""
    accept = MEANINGS["quantised"].advice
    squares = {r.layer: r.effect**2 for r in result.ranking if r.layer in finding.layers and r.effect}
    total, worst = sum(squares.values()), list[str]()
    if not 0 < total < math.inf:
        return Remedy("Keep the layers that matter in floating point.", advice=accept)
    while sum(squares[name] for name in worst) < total / 2 and len(worst) < _MOST_KEPT:
        worst.append(list(squares)[len(worst)])
    share = percent(sum(squares[name] for name in worst) / total)
    text = f"Keep {listed(worst, 2)} in floating point, for {share} of the squared error"
    lines = unquantised_lines(str(finding.format), [unlabelled(name) for name in worst])
    return _offer(text, tuple(lines), None, accept)


def _cured(result: Result, finding: Finding, cures: list[Experiment]) -> Remedy:
    """The experiments come with the cheapest to live with first."""
    cure, side = cures[0], sides.info(result, cures[0].side)
    where = f"On side {cure.side}, " if len(sides.distinct(result)) > 1 else ""
    left = f" ({number(cure.error)} is left)" if cure.error else ""
    text = f"{where}{cure.switch} cures this layer{left}"
    if cure.switch == "tf32=off" and sides.emulates(side):
        text = "tf32=off removes the emulated error. On an NVIDIA GPU, that is"
    return _offer(text, _lines(cure.switch, side), cure.switch, _beside_a_cure(finding, cure.switch))


def _tried_on_the_model(result: Result, finding: Finding, fix: Fix) -> Remedy:
    side, names = sides.info(result, fix.side), [name or "the model" for name, _ in fix.modules]
    change = f"{fix.switch} in {listed(names, 2)}" if names else fix.switch
    where = f"On side {fix.side}, "
    figures = f"the {fix.of.removesuffix('s')} error from {_error(fix.before)} to {_error(fix.after)}"
    helps = fix.after < fix.before / 2
    if not helps and not math.isfinite(fix.after):
        return Remedy(f"{where}{change} does not cure the model. {_advice(result, finding)}")
    if not helps and not any(e.fixed and e.switch == fix.switch for e in finding.experiments):
        return Remedy(f"{where}{change} does not help: it takes {figures}. {_advice(result, finding)}")
    text = (
        f"{where}{change} takes {figures}"
        if helps
        else f"{where}{change} cures this layer, and takes {figures}"
    )
    return _offer(
        text,
        tuple(fix.lines(side.spec, side.backend) if side else fix.lines("cpu")),
        fix.switch,
        _beside_a_cure(finding, fix.switch),
    )


def _error(value: float) -> str:
    return number(value) if math.isfinite(value) else "inf or NaN"


def _beside_a_cure(finding: Finding, switch: str) -> str:
    others = list(dict.fromkeys(e.switch for e in finding.experiments if e.fixed and e.switch != switch))
    advice = [f"{listed(others)} cures the layer too."] if others else []
    if finding.reason == "tf32":
        advice.append(_TF32)
    elif finding.graph:
        advice.append("It is still a fault to report: `divergence repro` writes a script for that.")
    elif finding.cause == "kernel":
        advice.append("It is still a fault to report." if finding.confirmed else _UNCONFIRMED)
    return " ".join(advice)


def experiments(result: Result, finding: Finding) -> list[Experiment]:
    """`repeat` tries its switches on the whole model, for all its findings at once."""
    whole_model = result.repeats.tried if result.repeats and finding.cause == "nondeterministic" else ()
    return [*finding.experiments, *whole_model]


def outcome(experiment: Experiment) -> str:
    if experiment.fixed:
        return "removes it"
    return f"could not run: {experiment.note}" if experiment.note and experiment.error is None else "no cure"
