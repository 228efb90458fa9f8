"""Faults of the ranks that show in the gradients that the optimizer gets."""

from __future__ import annotations

import math
from collections.abc import Iterator

from divergence.diagnosis.align.shards.joining import Joined
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.matching import ShardMatch
from divergence.diagnosis.checks.ranks import faults, partial_sums
from divergence.diagnosis.checks.ranks.faults import Fault
from divergence.diagnosis.pair import Pair
from divergence.numerics import shards, thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, control_margin, output_limit
from divergence.sides.placed import is_of_a_weight
from divergence.terms import Slot, rank_list
from divergence.trace.result import Finding
from divergence.trace.schema import state_name


class GradientCheck:
    """Follows one model from step to step, since only a full step has a control."""

    def __init__(self) -> None:
        self._controls: dict[Slot, Limit] = {}
        self._step = -1
        self._inherited: dict[str, float] = {}  # in that step, how far apart each weight's users' tensors are
        self._unseen: set[str] = set()  # the weights whose users have tensors that are unread

    def note(self, joined: Joined, pair: Pair) -> None:
        """Take in one of the calls, or shares of a call, whose gradients add up in a step."""
        if pair.step != self._step:
            self._step, self._inherited, self._unseen = pair.step, {}, set()
        index = joined.originals[1]
        for call in index.recording.calls:
            entries = [*index.operands(call.key, "backward"), *index.made.get((call.key, "backward"), [])]
            slots = [e.slot for e in entries if not is_of_a_weight(e.slot) and format_of(e.tensor.dtype)]
            gaps = [joined.matches[slot].difference.gap for slot in slots if slot in joined.matches]
            for name in call.uses:
                self._inherited[name] = max([self._inherited.get(name, 0.0), *gaps])
            self._unseen.update(call.uses if any(slot in joined.unread for slot in slots) else ())

    def run(self, joined: Joined, pair: Pair, level: RoundingLevel) -> Iterator[Finding]:
        """For a step in which no layer is at fault."""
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
            is_chance = is_noise and math.prod(match.copies[0].shape) < thresholds.FEW_ELEMENTS
            fault = _narrow(match, level)
            if not fault and difference.gap > output_limit(level.dtype) and not is_chance:
                if finding := _from_partial_sums(joined, pair, slot, match):
                    yield finding
                    return
                fault = _unreduced(match, what)
                fault = fault or faults.scaled(match, _counts(match), what, "ranks_scaled_gradient")
            if not fault and not is_noise and self._is_apart(slot, match, level, largest[slot.layer]):
                fault = _unexplained(match, what, joined)
            if fault:
                yield faults.of_a_weight(pair, slot, "backward", match, fault, what)

    def _is_apart(self, slot: Slot, match: ShardMatch, level: RoundingLevel, largest_of_layer: float) -> bool:
        """A gradient that is much smaller than its layer's others has lost digits as its terms cancelled.

        Neither that nor a kink makes a multiple of it.
        """
        name, size = state_name(slot.layer, slot.path), math.prod(match.copies[0].shape)
        gap, inherited = match.difference.gap, self._inherited.get(name, 0.0)
        unseen = thresholds.UNREAD_GAP if name in self._unseen else 0.0
        rounding = max(2 * Limit.nominal(level.dtype).rel, output_limit("float32"), 2 * unseen)
        if (
            size >= thresholds.FEW_ELEMENTS
            and gap > rounding + max(level.inherited, thresholds.CLEARLY * inherited)
            and _is_a_multiple(match)
        ):
            return True
        cancellation = max(largest_of_layer / (match.difference.scale or math.inf), 1.0)
        control = self._controls.get(slot, Limit()).rel * control_margin(size)
        return gap > max(level.limit_after(max(level.gap, inherited, unseen)) * cancellation, 2 * control)


def _is_a_multiple(match: ShardMatch) -> bool:
    own, difference = match.copies[1].sketch, match.difference
    if own is None or not difference.other_scale:
        return False
    return faults.explains(match, 1, shards.scaled(own, difference.scale / difference.other_scale))


def _counts(match: ShardMatch) -> list[int]:
    """The numbers of ranks over which a gradient may have been reduced."""
    counts = []
    for piece in (copy.pieces[0] for copy in match.copies):
        grid, mesh = piece.grid, piece.tensor.shard.mesh if piece.tensor.shard else ()
        counts += [grid.data_size, grid.model_size, grid.data_size * grid.model_size, *mesh]
    return counts


def _from_partial_sums(joined: Joined, pair: Pair, slot: Slot, match: ShardMatch) -> Finding | None:
    """The replicas' gradients differ because the layer was handed terms of a sum."""
    for side, reading in enumerate(match.readings):
        for call in faults.users(pair, slot) if len(reading.copies) > 1 else ():
            if finding := partial_sums.given_to(joined, pair, side, call.key, "backward", None):
                return finding
    return None


def _unreduced(match: ShardMatch, what: str) -> Fault | None:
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
                return Fault("ranks_unreduced_gradient", detail, side, reading.ranks)
    return None


def _narrow(match: ShardMatch, level: RoundingLevel) -> Fault | None:
    """Every value fits a narrower format than the layers compute in, and the error is that format's."""
    if match.difference.gap <= Limit.nominal(level.dtype).rel + thresholds.CLEARLY * level.gap:
        return None
    formats = [{piece.tensor.fits for piece in copy.pieces if piece.tensor.size} for copy in match.copies]
    sides = [side for side in (0, 1) if formats[side] and None not in formats[side]]
    narrow = coarsest(name for side in sides for name in formats[side])
    if not sides or any(len(match.readings[side].ranks) == 1 for side in sides):
        return None
    if coarsest([narrow, level.dtype]) == level.dtype or match.difference.gap > Limit.nominal(narrow).rel:
        return None
    who = "the ranks of both sides" if len(sides) > 1 else "the ranks"
    detail = f"{who} reduce their gradients in {narrow}"
    ranks = match.readings[sides[-1]].ranks
    return Fault("ranks_narrow", detail, sides[0] if len(sides) == 1 else None, ranks)


def _unexplained(match: ShardMatch, what: str, joined: Joined) -> Fault:
    if fault := faults.replicas_apart(match, what, match.difference.distance / thresholds.CLEARLY):
        return fault._replace(reason="ranks_gradient")
    detail = f"the layer's inputs and its outputs' gradients agree, but {what} does not when the step uses it"
    if joined.obstacle:
        detail = f"{what} differs when the step uses it; the batches and the layers could not be compared"
    return Fault("ranks_gradient", detail, *faults.ranks_of(match), confirmed=False)
