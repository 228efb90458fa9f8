"""What to do about a finding: the switch that was seen to work, and advice for its cause."""

from __future__ import annotations

import math
from typing import NamedTuple

from divergence.fixes import Fix, python_lines, unquantised_lines
from divergence.report import sides
from divergence.report.text import listed, number, percent, unlabelled
from divergence.spec import KERAS_BACKENDS
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Experiment, SideInfo

_BY_CAUSE = {
    "inputs": "Give both sides the same batch: check the preprocessing, the vocabulary and the order of "
    "the data. The model is not at fault.",
    "weights": "Load the same checkpoint on both sides, with strict=True.",
    "mode": "Call model.eval() on both sides for inference, or model.train() on both for training.",
    "code": "Run the same code on both sides: pin the library versions, and pass this layer's arguments "
    "explicitly, since defaults change.",
    "random": "Seed every generator that this layer draws from. One seed gives different numbers on "
    "different devices, so draw on the CPU and move the result.",
    "precision": "Compute this layer in a wider dtype, or accept the loss with --allow precision.",
    "overflow": "Keep this layer in float32 or bfloat16, or scale its values down.",
    "kernel": "Report it to the kernel's makers. Until it is fixed, run this layer on another device or "
    "version of its framework.",
    "nondeterministic": "Replace the op with one that sums in a fixed order, or accept the spread with "
    "--allow nondeterministic.",
    "tie": "Neither side is wrong. Break ties explicitly, as with a stable sort on rounded scores, or "
    "accept them with --allow tie.",
    "amplified": "Neither side is wrong. Compute this layer and those before it in a wider dtype, or "
    "rewrite it in a better-conditioned form.",
    "tolerance": "Loosen the tolerance, or drop it to learn whether rounding explains the difference.",
}
_OPTIMIZER = "Try the optimizer's plain implementation (fused=False, foreach=False), or float32 weights."
_OPTIMIZER_CODE = (
    "Give both sides the same optimizer, schedule and clipping. On resuming, load the states of all of them."
)
_UNSAVED = (
    "No state_dict holds this tensor, so loading cannot restore it. Compute it in the same way on both sides "
    "after loading, or make it a persistent buffer and save again."
)
_UNCONFIRMED = (
    "Which side is right is not confirmed: check this by hand before you change kernels or report it."
)
_DEPENDENT: dict[str | None, str] = {
    "rows": "Make this layer treat each row by itself. If it is a batch norm, call model.eval().",
    "padding": "Give this layer the mask, or positions that count from each row's first token.",
    "cache": "Check how this layer uses the cache and the positions. Until then, pass use_cache=False.",
}
_OF_RANKS: dict[str | None, str] = {
    "ranks:unreduced": "Reduce it over these ranks before it is used: with output_layouts=Replicate() in a "
    "row-wise layer, or with an all-reduce, which the backward pass of a column-wise layer needs too.",
    "ranks:unreduced-gradient": "Reduce these gradients before the optimizer steps. Call the wrapper and "
    "not its .module, leave no_sync() before the last backward pass, and look for weights that it ignores.",
    "ranks:scaled": "Reduce it exactly once, and as a sum if the ranks hold terms of it.",
    "ranks:scaled-gradient": "Reduce these gradients exactly once. DDP and FSDP average them, which suits "
    "a loss that is a mean over each rank's rows.",
    "ranks:gradient": "Look at what touches these gradients on their way to the optimizer: a communication "
    "hook, accumulation, zero_grad, or clipping by hand.",
    "ranks:narrow": "Reduce in float32, with reduce_dtype or without the compression hook, or accept the "
    "loss with --allow precision.",
    "ranks:replicas": "Give all replicas the same seed, checkpoint and optimizer, or broadcast from one.",
    "ranks:statistics": "Use torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), or a norm without batch "
    "statistics.",
    "ranks:loss": "Divide each rank's summed loss by all ranks' count, and multiply it by their number.",
    "ranks:clipping": "Clip after the reduction, and give clip_grad_norm_ the DTensors, not their shards.",
    "ranks:optimizer": "Give the optimizer whole tensors or DTensors where it takes a norm or a product.",
    "ranks:own-state": "All-reduce what this state is updated with.",
    "ranks:statistic": "Reduce that statistic over the ranks before the loss uses it.",
    "ranks:layout": "Check what this layer's code assumes of its tensors' shapes and order, as in a view "
    "into heads, a chunk of fused weights or a mean over the rows.",
    "ranks:tensor-batch": "Give ranks that share the model the same rows: sample by the data-parallel rank.",
    "ranks:batch": "Give the ranks their shares of the same whole batch. The model is not at fault.",
}
_DRAWS_IN_EVAL = "Draw only in training, as in F.dropout(x, p, self.training), or seed before each call."
_FOR_KERAS = {
    _BY_CAUSE["weights"]: "Load the same checkpoint on both sides, with skip_mismatch=False.",
    _BY_CAUSE["mode"]: "Call the model with the same `training` on both sides.",
    _DEPENDENT[
        "rows"
    ]: "Make this layer treat each row by itself. If it is a batch norm, pass training=False.",
    _DRAWS_IN_EVAL: "Draw only if `training` is true, or seed before each call.",
    _OPTIMIZER: "Try the optimizer with jit_compile=False, or float32 weights.",
}
_MOST_KEPT = 8
_TF32 = "If TF32's error is acceptable, pass --allow precision."


class Remedy(NamedTuple):
    text: str  # ends in a colon when there are lines
    lines: tuple[str, ...] = ()  # Python to paste
    switch: str | None = None  # set only if it was seen to work
    advice: str = ""  # what else there is to do


def _advice(result: Result, finding: Finding) -> str:
    text = _in_torchs_words(finding)
    is_keras = any(side.backend in KERAS_BACKENDS for side in result.header.sides)
    return _FOR_KERAS.get(text, text) if is_keras else text


def _in_torchs_words(finding: Finding) -> str:
    if finding.setting in _OF_RANKS:
        return _OF_RANKS[finding.setting]
    if finding.phase == "optimizer" and finding.cause != "tolerance":
        return _OPTIMIZER_CODE if finding.cause == "code" else _OPTIMIZER
    if finding.setting == "script":
        return "No layer is at fault. Compare the two scripts' own code at this point."
    if finding.setting == "token":
        return "The texts go their own ways from here. Accept that with --allow tie, or use a wider dtype."
    if finding.setting == "generation":
        return "Give both sides the same generation_config.json, and the same arguments to generate."
    if finding.setting == "sampling":
        return "One seed gives other draws on other devices. Compare with do_sample=False."
    if finding.depends_on in _DEPENDENT:
        return _DEPENDENT[finding.depends_on]
    if finding.setting == "eval":
        return _DRAWS_IN_EVAL
    if finding.setting == "cast":
        return (
            "Keep that state in float32: take a copy before you cast the model, and put it back afterwards."
        )
    if finding.stage == "the export":
        return "Write this layer with ops that the exporter knows, or try the other exporter, and report it."
    if finding.counterpart and finding.cause == "weights" and finding.side is not None:
        return "Quantise it again from the same weights, calibrated on data like this batch."
    if finding.counterpart and finding.cause != "kernel":
        return (
            "Compare the two layers' code, options and weights. If they are not meant as a pair, use --pair."
        )
    if finding.cost and finding.cost.of == "alone":
        return "If the checkpoints are meant to differ, the ranking shows where that matters."
    if finding.setting == "backend":
        return "The back ends define this layer differently. Run the model on the one that it was trained on."
    if finding.unsaved:
        return _UNSAVED
    if finding.cause == "kernel" and not finding.confirmed:
        return _UNCONFIRMED
    if finding.cause in ("tie", "amplified") and not finding.confirmed:
        return _BY_CAUSE[finding.cause].removeprefix("Neither side is wrong. ")
    return _BY_CAUSE.get(finding.cause, "Look at this layer on both sides.")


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
    if finding.setting == "tf32" and side and side.settings.get("tf32") == "off":
        text = "The TF32 flags are already off there, so a library, kernel or driver shortens the values."
        return Remedy(text, advice=_advice(result, finding))
    if finding.setting == "tf32":
        return _offer("Turn TF32 off (not tried here)", _lines("tf32=off", side), None, _TF32)
    if finding.cause == "nondeterministic" and not (result.repeats and result.repeats.tried):
        return Remedy("Run `divergence repeat` on that side: it finds the fewest settings that stop this.")
    tried = [e.switch for e in experiments(result, finding) if e.error is not None or not e.note]
    failed = f"No switch removes it ({len(tried)} tried). " if tried else ""
    return Remedy(failed + _advice(result, finding))


def is_quantisation(finding: Finding) -> bool:
    return (finding.setting or "").startswith("quantised:")


def _kept_in_floating_point(result: Result, finding: Finding) -> Remedy:
    """The fewest layers that make half of the error, whose squares add up as independent errors do."""
    accept = "If the error is acceptable, pass --allow precision."
    squares = {r.layer: r.effect**2 for r in result.ranking if r.layer in finding.layers and r.effect}
    total, worst = sum(squares.values()), list[str]()
    if not 0 < total < math.inf:
        return Remedy("Keep the layers that matter in floating point.", advice=accept)
    while sum(squares[name] for name in worst) < total / 2 and len(worst) < _MOST_KEPT:
        worst.append(list(squares)[len(worst)])
    share = percent(sum(squares[name] for name in worst) / total)
    text = f"Keep {listed(worst, 2)} in floating point, for {share} of the squared error"
    lines = unquantised_lines(str(finding.setting).partition(":")[2], [unlabelled(name) for name in worst])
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
    if finding.setting == "tf32":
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
