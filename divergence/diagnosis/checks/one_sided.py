"""What a layer's own code does on one side only: cut a gradient, write state, or compute narrowly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from divergence.diagnosis.align.by_name import Structure
from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.index import Index
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit
from divergence.reasons import Reason
from divergence.trace.schema import Call, Entry, SideInfo, state_name


def has_tensors(pair: Pair) -> bool:
    """Whether a side has a tensor that the other lacks. Equal bits elsewhere then settle nothing."""
    a, b = (
        {slot for slot in side.entries if slot.role in ("output", "input", "grad", "draw")}
        for side in pair.sides
    )
    return a != b


def cut_gradients(pair: Pair, found: SetUp) -> None:
    """A gradient that a call's own code makes on one side only."""
    a, b = (side.recording for side in pair.sides)
    if a.inputs_with_gradients != b.inputs_with_gradients or not (a.backward and b.backward):
        return
    for side, index in enumerate(pair.sides):
        other = pair.sides[1 - side]
        for entry in index.recording.role("grad"):
            key, tensor = entry.slot.call_key, entry.tensor
            if entry.slot in other.entries or key not in other.calls or not (tensor.ref or tensor.sketch):
                continue
            source = index.differentiated(entry)
            if source is None or source.slot.is_written_state or not pair.sketch(tensor).norm:
                continue
            call = index.calls[key]
            if handed_on := _handed_on(index, other, source, call):
                if not _passes_through(pair, entry, handed_on):
                    detail = (
                        f"only side {side} changes the gradient here; the other hands the tensor on as it is"
                    )
                    found.findings.append(
                        pair.finding(
                            call,
                            "backward",
                            "code",
                            entry.slot,
                            detail=detail,
                            confirmed=True,
                            order=-call.start,
                        )
                    )
                continue
            blamed = _first_to_detach(index, other, source) or call
            detail = f"only side {side} sends a gradient back through {key.layer or 'the model'}"
            found.add(pair, blamed, "code", f"{detail}, as if the other detached or froze what is before it")
            found.excused.add(blamed.key)
            return


def _first_to_detach(index: Index, other: Index, source: Entry) -> Call | None:
    """If `source` has no gradient on the other side, the first call there to make a tensor without one."""

    def is_cut(entry: Entry) -> bool:
        return (
            entry.point is not None
            and entry.slot in other.entries
            and other.entries[entry.slot].point is None
        )

    cut = [other.entries[entry.slot] for entry in index.recording.role("input", "output") if is_cut(entry)]
    return other.recording.calls[max(cut[0].owner, 0)] if is_cut(source) else None


def _handed_on(index: Index, other: Index, source: Entry, call: Call) -> list[Entry]:
    """The total gradients of what a call makes where the other side's hands `source` itself on."""
    theirs = other.entries.get(source.slot)
    totals: dict[int | None, Entry] = {}
    for made in index.made.get((call.key, "forward"), []) if theirs and theirs.point is not None else ():
        total = index.entries.get(
            made.slot.with_role("input_grad" if made.role == "input" else "output_grad")
        )
        if (
            total
            and theirs
            and (same_slot := other.entries.get(made.slot))
            and same_slot.point == theirs.point
        ):
            totals[made.point] = total
    return list(totals.values())


def _passes_through(pair: Pair, gradient: Entry, totals: list[Entry]) -> bool:
    """Whether a gradient is just the sum of these, as behind a clamp that changes nothing."""
    if any(total.tensor.shape != gradient.tensor.shape for total in totals):
        return False
    own = pair.sketch(gradient.tensor)
    apart = own.projections - sum(pair.sketch(total.tensor).projections for total in totals)
    return (
        math.hypot(*apart) <= 2 * Limit.nominal(coarsest([gradient.tensor.dtype, "float32"])).rel * own.norm
    )


def writes(pair: Pair, structure: Structure, found: SetUp) -> None:
    """State that a layer writes on one side only."""
    if found.findings or pair.index_flipped or not all(side.recording.holds_state for side in pair.sides):
        return
    written = [
        {
            state_name(e.layer, e.path.partition(".")[2]): e
            for e in side.recording.role("input", "output")
            if e.slot.is_written_state
        }
        for side in pair.sides
    ]
    for side, (mine, other) in enumerate((written, written[::-1])):
        for name, entry in mine.items():
            call = pair.sides[side].recording.calls[entry.owner]
            is_known = call.key in structure.absorbed or call.key in found.excused
            if name not in other and not is_known and not entry.same_values:
                detail = f"only side {side} writes the state {name}"
                found.findings.append(pair.finding(call, "forward", "code", detail=detail, confirmed=True))
                found.excused.add(call.key)


def precision(pair: Pair, found: SetUp, infos: Sequence[SideInfo]) -> None:
    """A side that computes in a narrower dtype than its weights, its settings or the other side."""
    for call in pair.shared:
        calls = [side.calls[call.key] for side in pair.sides]
        inner = [each.inner or each.dtype for each in calls]
        if None in inner or inner[0] == inner[1] or call.key in found.excused:
            continue
        side = inner.index(coarsest(inner))
        promised = coarsest([inner[1 - side], *(info.dtype for info in infos)])
        if calls[side].inner is None or coarsest([inner[side], promised]) == promised:
            continue
        for _, entry in pair.own_work(call.key, "forward"):
            difference = pair.difference(entry.slot, ulp=True)
            if difference and not Limit.nominal(promised).admits_whole(difference):
                reason: Reason = "autocast" if calls[side].under_autocast else "narrow_format"
                how = "an autocast makes it compute" if reason == "autocast" else "its own code computes"
                detail = f"on side {side} {how} in {inner[side]}, which nobody asked for"
                finding = pair.finding(
                    call, "forward", reason, entry.slot, side=side, detail=detail, confirmed=True
                )
                found.findings.append(
                    replace(finding, format=inner[side], difference=difference, limit=Limit.nominal(promised))
                )
                break
