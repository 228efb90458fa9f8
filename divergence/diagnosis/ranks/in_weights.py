"""Faults of the ranks that show in the reduced gradients, the clipping and the weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from divergence.diagnosis.pair import Pair
from divergence.diagnosis.ranks import faults, in_layers
from divergence.diagnosis.ranks.faults import Fault
from divergence.diagnosis.ranks.group import ByRank
from divergence.diagnosis.ranks.joining import Joined
from divergence.diagnosis.ranks.level import Level
from divergence.diagnosis.ranks.matching import Match
from divergence.numerics import shards
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit, control_margin, output_limit
from divergence.terms import CallKey, Phase, Slot, rank_list
from divergence.trace.result import Finding
from divergence.trace.schema import Call, state_name

_DRIFT = 1e-6  # of a weight's norm. Replicas that get the same gradients stay equal to the last bits
_FEW = 16  # so few elements of pure rounding can be in any ratio by chance


class WeightJudge:
    """Follows one model from step to step."""

    def __init__(self) -> None:
        self._controls: dict[Slot, Limit] = {}
        self._noisy: set[Slot] = set()  # weights whose replicas have had gradients that differ by rounding

    def drifted(self, joined: Joined, pair: Pair, role: str) -> Iterator[Finding]:
        """Replicas with other weights, or other updates."""
        for slot, match in joined.matches.items():
            weight = joined.matches.get(slot.with_role("state"))
            if slot.role != role or weight is None or slot.with_role("state") in self._noisy:
                continue
            if role == "state" and slot.with_role("param_grad") not in joined.matches and pair.step:
                continue  # a buffer may follow its own rank's rows
            size = max(weight.difference.scale, weight.difference.other_scale, match.difference.scale)
            what = slot.path if role == "state" else f"the update of {slot.path}"
            if fault := faults.replicas_apart(match, what, _DRIFT * size, "weights"):
                yield _finding(pair, slot, "setup" if role == "state" else "optimizer", match, fault, what)

    def gradients(self, joined: Joined, pair: Pair, level: Level, is_all_read: bool) -> Iterator[Finding]:
        """For a step whose layers all agree. Unless it `is_all_read`, only exact explanations count."""
        matches = {slot: match for slot, match in joined.matches.items() if slot.role == "param_grad"}
        largest: dict[str, float] = {}  # the norm of each layer's largest gradient
        for slot, match in matches.items():
            largest[slot.layer] = max(largest.get(slot.layer, 0.0), match.difference.scale)
            if control := pair.control(slot):
                self._controls[slot] = control
        noise = Limit.nominal(level.dtype).rel * max(largest.values(), default=0.0)
        for slot, match in matches.items():
            difference, what = match.difference, f"the gradient of {slot.path}"
            is_noise = difference.rel < math.inf and difference.distance <= noise
            is_chance = is_noise and math.prod(match.copies[0].shape) < _FEW
            fault = _narrow(match, level)
            if not fault and difference.gap > output_limit(level.dtype) and not is_chance:
                if finding := _from_partial_sums(joined, pair, slot, match):
                    yield finding
                    return
                fault = _unreduced(match, what) or faults.scaled(
                    match, _counts(match), what, "scaled-gradient"
                )
            if not fault and is_all_read and not is_noise:
                is_apart = difference.gap > self._allowed(slot, match, level, largest[slot.layer])
                fault = _unexplained(match, what) if is_apart else None
            if fault:
                yield _finding(pair, slot, "backward", match, fault, what)
            elif any(len(reading.copies) > 1 for reading in match.readings):
                self._noisy.add(slot.with_role("state"))

    def _allowed(self, slot: Slot, match: Match, level: Level, largest_of_layer: float) -> float:
        """A gradient that is much smaller than its layer's others has lost digits as its terms cancelled."""
        cancellation = largest_of_layer / (match.difference.scale or math.inf)
        control = self._controls.get(slot, Limit()).rel * control_margin(math.prod(match.copies[0].shape))
        return max(level.limit * max(cancellation, 1.0), 2 * control)


def _users(pair: Pair, slot: Slot) -> list[Call]:
    name = state_name(slot.layer, slot.path)
    return [call for call in pair.sides[1].recording.calls if name in call.uses]


def _finding(pair: Pair, slot: Slot, phase: Phase, match: Match, fault: Fault, what: str) -> Finding:
    users = _users(pair, slot)
    start = users[-1].start if users else 0
    call = pair.sides[1].calls.get(CallKey(slot.layer, 0), Call(slot.layer, 0, ""))
    fields = {
        "tensor": what,
        "difference": match.difference,
        "order": -start if phase == "backward" else start,
    }
    return pair.finding(call, phase, fault.cause, None, **fields, **fault.fields())


def _counts(match: Match) -> list[int]:
    """The numbers of ranks over which a gradient may have been reduced."""
    counts = []
    for piece in (copy.pieces[0] for copy in match.copies):
        grid, mesh = piece.grid, piece.tensor.shard.mesh if piece.tensor.shard else ()
        counts += [grid.data_size, grid.model_size, grid.data_size * grid.model_size, *mesh]
    return counts


def _from_partial_sums(joined: Joined, pair: Pair, slot: Slot, match: Match) -> Finding | None:
    """The replicas' gradients differ because the layer was handed terms of a sum."""
    for side, reading in enumerate(match.readings):
        for call in _users(pair, slot) if len(reading.copies) > 1 else ():
            if finding := in_layers.unreduced(joined, pair, side, call.key, "backward", None):
                return finding
    return None


def _unreduced(match: Match, what: str) -> Fault | None:
    for side, reading in enumerate(match.readings):
        sketches = [copy.sketch for copy in reading.copies if copy.sketch]
        if len(sketches) < 2:
            continue
        for name, factor in (("mean", 1 / len(sketches)), ("sum", 1.0)):
            if faults.explains(match, side, shards.scaled(shards.added(sketches), factor)):
                detail = (
                    f"a reduction is missing: {what} differs between {rank_list(reading.ranks)}, "
                    f"and its {name} over them is what side {1 - side} has"
                )
                return Fault("unreduced-gradient", detail, side, reading.ranks)
    return None


def _narrow(match: Match, level: Level) -> Fault | None:
    """Every value fits a narrower format than the layers compute in, and the error is that format's."""
    if match.difference.gap <= Limit.nominal(level.dtype).rel + 4 * level.gap:
        return None
    formats = [{piece.tensor.fits for piece in copy.pieces if piece.tensor.size} for copy in match.copies]
    for side, reading in enumerate(match.readings):
        narrow = coarsest(formats[side])
        is_narrow = narrow and None not in formats[side] and coarsest([narrow, level.dtype]) != level.dtype
        is_alone_in_that = formats[1 - side] == {None} and len(reading.ranks) > 1
        if is_narrow and is_alone_in_that and match.difference.gap <= Limit.nominal(narrow).rel:
            detail = f"the ranks reduce their gradients in {narrow}"
            return Fault("narrow", detail, side, reading.ranks, "precision")
    return None


def _unexplained(match: Match, what: str) -> Fault:
    if fault := faults.replicas_apart(match, what, match.difference.distance / 4):
        return fault._replace(kind="gradient")
    detail = f"the layer's inputs and its outputs' gradients agree, but {what} does not when the step uses it"
    return Fault("gradient", detail, *faults.ranks_of(match), confirmed=False)


def clipping(sides: Sequence[ByRank], pair: Pair, level: Level) -> Finding | None:
    """The gradients agree, yet some ranks clip them by another norm."""
    norms = [
        {rank: r.clipping.norm for rank, r in side.items() if r.clipping and r.clipping.norm}
        for side in sides
    ]
    is_reached = any(r.clipping and r.clipping.reached for side in sides for r in side.values())
    if not (all(norms) and is_reached):
        return None
    side = int(len(sides[1]) >= len(sides[0]))
    other = next(iter(norms[1 - side].values()))
    wrong = [rank for rank, norm in norms[side].items() if abs(norm - other) > level.limit * other]
    if not wrong or len(set(norms[1 - side].values())) > 1 or pair.pooled("param_grad") > level.limit / 2:
        return None
    detail = (
        f"the gradients agree, but rank {wrong[0]} clips them by a norm of {norms[side][wrong[0]]:.4g}, "
        f"and side {1 - side} by {other:.4g}"
    )
    return pair.finding(
        pair.whole_model, "optimizer", "code", None, **Fault("clipping", detail, side, wrong).fields()
    )
