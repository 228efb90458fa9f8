"""The optimizer's step on two sides: its options, and each side's update against its own in float64."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.pair import Pair, same
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest
from divergence.terms import CallKey
from divergence.trace.result import Finding
from divergence.trace.schema import IMPLEMENTATION, Call, Entry, Recording
from divergence.trace.summaries import UpdateSummary


def other_loss_scale(a: Recording | UpdateSummary, b: Recording | UpdateSummary) -> str | None:
    if (a.loss_scale or 1) == (b.loss_scale or 1):
        return None
    return f"the loss is scaled by {a.loss_scale or 1:g} on side 0 and by {b.loss_scale or 1:g} on side 1"


def other_clipping(a: Recording | UpdateSummary, b: Recording | UpdateSummary) -> str | None:
    words = [f"by {c.by} at {c.threshold:g}" if c else "not at all" for c in (a.clipping, b.clipping)]
    if words[0] != words[1] and any(c and c.reached for c in (a.clipping, b.clipping)):
        return f"the clipping threshold differs: side 0 clips {words[0]}, and side 1 {words[1]}"
    return None


def other_options(a: dict[str, str], b: dict[str, str]) -> str | None:
    changes = [
        f"{name} is {a[name]} on side 0 and {value} on side 1"
        for name, value in b.items()
        if a.get(name, value) != value and not name.startswith(IMPLEMENTATION)
    ]
    return "the optimizer's " + "; ".join(changes[:3]) if changes else None


def recorded_loop_settings(pair: Pair) -> str | None:
    a, b = (side.recording for side in pair.sides)
    if not (a.holds_state and b.holds_state and a.backward and b.backward):
        return None
    return other_loss_scale(a, b) or other_clipping(a, b)


def updates(pair: Pair) -> list[Finding]:
    """Optimizer findings: other options, or one side's update that is not what float64 makes of it."""
    options = [side.recording.optimizer for side in pair.sides]
    if detail := other_options(*options) or recorded_loop_settings(pair):
        return [
            pair.finding(pair.whole_model, "optimizer", "optimizer_options", detail=detail, confirmed=True)
        ]
    switched = [n for n in IMPLEMENTATION if options[0].get(n) != options[1].get(n)]
    found: dict[str, Finding] = {}
    for a, b in pair.matched("update"):
        failed = {side: e.check for side, e in enumerate((a, b)) if e.check and e.check.failed}
        errors = [e.check.error.rel if e.check else 0.0 for e in (a, b)]
        if (
            not failed
            or same(a.tensor, b.tensor)
            or b.layer in found
            or (len(failed) == 2 and max(errors) <= 2 * min(errors))
        ):
            continue
        side = max(failed, key=lambda s: errors[s])
        found[b.layer] = finding = wrong_update(pair, side, (a, b)[side])
        finding.errors = errors[0], errors[1]
        finding.detail += "".join(f"; side {side} has {name}={options[side].get(name)}" for name in switched)
    return list(found.values()) or _lost_updates(pair)


def _lost_updates(pair: Pair) -> list[Finding]:
    """The narrower of two dtypes cannot hold the steps that its optimizer means to take."""
    dtypes = [coarsest(e.tensor.dtype for e in side.recording.role("state")) for side in pair.sides]
    if dtypes[0] == dtypes[1] or None in dtypes:
        return []
    side = dtypes.index(coarsest(dtypes))
    checked = [(e, e.check) for e in pair.sides[side].recording.role("update") if e.check]
    losses = {entry.slot: check.error.scale**2 * (1 - check.applied) for entry, check in checked}
    share = sum(losses.values()) / (sum(check.error.scale**2 for _, check in checked) or 1.0)
    if not share > thresholds.LOST_UPDATE:
        return []
    slot = max(losses, key=losses.__getitem__)
    call = pair.sides[side].calls.get(CallKey(slot.layer, 0), Call(slot.layer, 0, ""))
    detail = f"weights in {dtypes[side]} are too coarse for steps this small: {share:.0%} of the step is lost"
    found = pair.finding(call, "optimizer", "lost_updates", side=side, confirmed=True, detail=detail)
    return [replace(found, tensor=f"the update of {slot.path}", difference=pair.difference(slot))]


def wrong_update(pair: Pair, side: int, update: Entry) -> Finding:
    index, check = pair.sides[side], update.check
    assert check is not None
    call = index.calls.get(CallKey(update.layer, 0), Call(update.layer, 0, ""))
    finding = pair.finding(
        call, "optimizer", "update_overflow" if check.error.nonfinite else "update_kernel", side=side
    )
    name = index.recording.optimizer.get("type", "the optimizer")
    finding.detail = f"{name}'s step is not what float64 makes of the same weights and gradients"
    finding.tensor, finding.difference, finding.limit = (
        f"the update of {update.path}",
        check.error,
        check.limit,
    )
    return replace(finding, confirmed=True, against_float64=True, order=index.places[update.slot])
