"""What to do about a finding: the switch that was seen to work, and advice for its cause."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from divergence.fixes import Fix, excluding_lines, python_lines, unquantised_lines
from divergence.reasons import MEANINGS
from divergence.report import sides
from divergence.report.text import listed, number, percent, unlabelled
from divergence.spec import KERAS_BACKENDS
from divergence.terms import OF_A_MODEL, SOUND_LENGTH
from divergence.trace import traits
from divergence.trace.result import ChangedSetting, Finding, Result, costliest
from divergence.trace.schema import Experiment, SideInfo

_UNCONFIRMED = (
    "Which side is right is not confirmed: check this by hand before you change kernels or report it."
)
# The most of the results' error that a fix may leave, and the same if it was seen to cure the layer itself.
_BETTER, _BETTER_WITH_A_CURE = 0.5, 0.9
_OTHER_ROWS = re.compile(r"the shapes differ, \(\d+(.*)\) against \(\d+\1\)")


class Remedy(NamedTuple):
    text: str  # ends in a colon when there are lines
    lines: tuple[str, ...] = ()  # Python to paste
    switch: str | None = None  # set only if it was seen to work
    advice: str = ""  # what else there is to do


def settings_behind(result: Result, finding: Finding) -> list[ChangedSetting]:
    """Those that could have brought it about. They are named once, at the first finding of its cause."""
    first = next((each for each in result.findings if each.cause == finding.cause), finding)
    if finding is not first or finding.reason in ("label_map", "output_settings"):
        return []
    if finding.cause == "inputs":
        return result.changed_settings
    of_models = [change for change in result.changed_settings if change.holder.startswith(OF_A_MODEL)]
    return of_models if finding.cause in ("code", "weights", "random") else []


def _for_other_inputs(result: Result, finding: Finding) -> str | None:
    around = [
        change for change in settings_behind(result, finding) if not change.holder.startswith(OF_A_MODEL)
    ]
    if rates := next((change.rates for change in around if change.rates), None):
        return f"Resample the sound to {rates[1]:,} Hz on both sides, unless one clip is really longer."
    if around := [change for change in around if change.key != SOUND_LENGTH]:
        holders = listed(list(dict.fromkeys(change.holder for change in around)))
        return f"Give the {holders} the same settings on both sides, and check that they read the same data."
    if _OTHER_ROWS.fullmatch(finding.detail):
        return (
            "The batches have other numbers of rows, and could not be joined into the same data. Check the "
            "data and its order, or record both sides with one batch size."
        )
    if finding.agreed_until is not None:
        return "Compare what the scripts compute and read between the two calls. The model is not at fault."
    return None


def _advice(result: Result, finding: Finding) -> str:
    meaning = MEANINGS[finding.reason]
    if finding.reason == "kernel" and not finding.confirmed:
        return _UNCONFIRMED
    if finding.reason == "inputs" and (specific := _for_other_inputs(result, finding)):
        return specific
    if finding.reason == "dump" and finding.stretch:
        return f"To narrow it down, also dump the output of {listed(finding.stretch, 6)}."
    if finding.reason == "tie" and finding.confirmed:
        return f"Neither side is wrong. {meaning.advice}"
    if meaning.export_advice and result.header.sides and all(map(traits.is_export, result.header.sides)):
        return meaning.export_advice
    is_keras = any(side.backend in KERAS_BACKENDS for side in result.header.sides)
    return meaning.keras_advice if is_keras and meaning.keras_advice else meaning.advice


def _lines(switch: str, side: SideInfo | None) -> tuple[str, ...]:
    # An emulation stands for an NVIDIA GPU, so those are the flags that its user needs.
    device = "cuda" if sides.emulates(side) and switch == "tf32=off" else side and sides.device_type(side)
    return tuple(python_lines(switch, device or "cpu", side.backend if side else None))


def _offer(text: str, lines: tuple[str, ...], switch: str | None, advice: str) -> Remedy:
    return Remedy(text + (":" if lines else "."), lines, switch, advice)


def remedy(result: Result, finding: Finding) -> Remedy:
    found = _remedy(result, finding)
    if finding.allowed or not MEANINGS[finding.reason].is_acceptable:
        return found
    return found._replace(
        advice=f"{found.advice} To accept it and exit 0, pass --allow {finding.cause}.".strip()
    )


def _remedy(result: Result, finding: Finding) -> Remedy:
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
        return _offer("Turn TF32 off (not tried here)", _lines("tf32=off", side), None, "")
    if finding.cause == "nondeterministic" and not (result.repeats and result.repeats.tried):
        return Remedy("Run `divergence repeat` on that side: it finds the fewest settings that stop this.")
    tried = [e.switch for e in experiments(result, finding) if e.error is not None or not e.note]
    failed = f"No switch removes it ({len(tried)} tried). " if tried else ""
    return Remedy(failed + _advice(result, finding))


def is_quantisation(finding: Finding) -> bool:
    return finding.reason == "quantised"


def _kept_in_floating_point(result: Result, finding: Finding) -> Remedy:
    shares = costliest(result.ranking, finding.layers)
    if (tried := finding.excluded) is not None:
        text = f"Keeping {listed(tried.layers, 2)} in floating point"
        figures = f"takes the output error from {_error(tried.before)} to {_error(tried.after)}"
        if not tried.after < tried.before * _BETTER_WITH_A_CURE:
            return Remedy(f"{text} does not help: it {figures}.")
        lines = excluding_lines([unlabelled(name) for name in tried.layers])
        return _offer(f"{text} {figures}", tuple(lines), None, "")
    if not shares:
        return Remedy(MEANINGS["quantised"].advice)
    share = percent(sum(shares.values()))
    text = f"Keep {listed(list(shares), 2)} in floating point, which removes {share} of the squared error"
    lines = unquantised_lines(str(finding.format), [unlabelled(name) for name in shares], finding.quantised)
    text += ". Start again from the float model" if lines else ""
    return _offer(text, tuple(lines), None, "")


def _for_side(result: Result, side: int) -> str:
    return f" (side: {sides.name(result, side)})" if len(sides.distinct(result)) > 1 else ""


def _cured(result: Result, finding: Finding, cures: list[Experiment]) -> Remedy:
    """The experiments come with the cheapest to live with first."""
    cure, side = cures[0], sides.info(result, cures[0].side)
    left = f" (its error falls to {number(cure.error)})" if cure.error else ""
    text = f"Use {cure.switch}{_for_side(result, cure.side)}. That cures this layer{left}"
    if cure.switch == "tf32=off" and sides.emulates(side):
        text = "tf32=off removes the emulated error. On an NVIDIA GPU, that is"
    return _offer(text, _lines(cure.switch, side), cure.switch, _beside_a_cure(finding, cure.switch))


def _tried_on_the_model(result: Result, finding: Finding, fix: Fix) -> Remedy:
    side, names = sides.info(result, fix.side), [name or "the model" for name, _ in fix.modules]
    layers = " and ".join(names) if len(names) == 2 else listed(names, 2)
    change = f"{fix.switch} in {layers}" if names else fix.switch
    figures = f"the {fix.of.removesuffix('s')} error from {_error(fix.before)} to {_error(fix.after)}"
    if not math.isfinite(fix.after):
        return Remedy(f"{change} does not cure the model. {_advice(result, finding)}")
    cures_the_layer = any(e.fixed and e.switch == fix.switch for e in finding.experiments)
    if not fix.after < fix.before * (_BETTER_WITH_A_CURE if cures_the_layer else _BETTER):
        return Remedy(f"{change} does not help: it takes {figures}. {_advice(result, finding)}")
    return _offer(
        f"Use {change}{_for_side(result, fix.side)}. That takes {figures}",
        tuple(fix.lines(side.spec, side.backend) if side else fix.lines("cpu")),
        fix.switch,
        _beside_a_cure(finding, fix.switch),
    )


def _error(value: float) -> str:
    return number(value) if math.isfinite(value) else "inf or NaN"


def _beside_a_cure(finding: Finding, switch: str) -> str:
    others = list(dict.fromkeys(e.switch for e in finding.experiments if e.fixed and e.switch != switch))
    advice = [f"{listed(others)} cures the layer too."] if others else []
    if finding.reason == "int8_overflow":
        advice.append(MEANINGS[finding.reason].advice)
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
