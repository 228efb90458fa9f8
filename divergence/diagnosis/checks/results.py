"""Whether what the two sides really give agrees: outputs, gradients, updates and state.

This knows no workload, and takes nothing on trust from the layers. A result agrees if it has half its digits,
or is as close as a rounding control's. Where no control covers it, it must not jump; drift.py has that rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

from divergence.diagnosis.checks.bias_gradients import rounding_of_bias
from divergence.diagnosis.checks.drift import KINDS, Drift, Kind
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import result_name
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import (
    control_margin,
    control_noise,
    flip_limit,
    is_mostly_noise,
    is_multiple,
    output_limit,
)
from divergence.numerics.measure import Difference
from divergence.terms import Slot
from divergence.trace.schema import state_name

_NAMED_BY_LAYER = ("state", "param_grad", "update")


def open_lines(pair: Pair, ledger: Ledger) -> list[Slot]:
    """Give each result a line. Equal bits settle it; the others are returned."""
    unsettled = []
    a, b = pair.real.sides
    read = {name for side in (a, b) for call in side.recording.calls for name in call.uses}
    for slot in dict.fromkeys(entry.slot for side in (a, b) for entry in side.recording.results()):
        if slot.role == "inference_output" and not all(s.recording.role(slot.role) for s in (a, b)):
            continue  # a script's trace, or an older one, has no such pass
        if slot.role == "state" and state_name(slot.layer, slot.path) not in read:
            continue  # it was judged where it was loaded or written
        if _is_another_name(pair.real, slot):
            continue
        named = slot._replace(layer=pair.named(slot.layer)) if slot.role in _NAMED_BY_LAYER else slot
        ledger.open(slot, result_name(named))
        if slot in a.entries and slot in b.entries and same(a.entries[slot].tensor, b.entries[slot].tensor):
            ledger.agree(slot, 0.0, 0.0)
        else:
            unsettled.append(slot)
    return unsettled


def _is_another_name(pair: Pair, slot: Slot) -> bool:
    """Whether only one side has this name for a shared weight that both have under another."""
    holders = [side for side in pair.sides if slot in side.entries]
    if len(holders) != 1 or slot.role not in _NAMED_BY_LAYER:
        return False
    own = holders[0].entries
    if slot.role == "param_grad" and own[slot].point is None:  # two weights may have equal gradients
        return False
    twins = (b.slot for _, b in pair.matched(slot.role) if own[b.slot].point == own[slot].point)
    return any(same(own[twin].tensor, own[slot].tensor) for twin in twins)


def _are_rearranged(pair: Pair, slots: list[Slot]) -> bool:
    """Whether the sides hold these weights in other arrangements, and their norms agree all together."""
    norms = []
    for side, other in (pair.sides, pair.sides[::-1]):
        own = [side.entries[slot] for slot in slots if slot in side.entries]
        read = {name for call in other.recording.calls for name in call.uses}
        untrained = (e for e in own if e.slot.with_role("param_grad") not in other.entries)
        if any(state_name(entry.layer, entry.path) in read for entry in untrained):
            return False
        if not own or not all(entry.tensor.ref or entry.tensor.sketch for entry in own):
            return False
        norms.append(math.hypot(*(pair.sketch(entry.tensor).norm for entry in own)))
    return math.isclose(*norms, rel_tol=output_limit(pair.coarsest_precision))


def _kind(slot: Slot) -> Kind:
    if slot.role == "state":
        return "weights"
    if slot.role == "update":
        return "updates"
    return "gradients" if slot.role.endswith("_grad") else "outputs"


def _is_answer(slot: Slot) -> bool:
    return slot.role in ("output", "inference_output") and not (slot.is_effect or slot.is_carried)


class ResultCheck:
    """Follows one comparison from step to step."""

    def __init__(self) -> None:
        self.drift = Drift()

    def run(
        self,
        pair: Pair,
        ledger: Ledger,
        slots: Sequence[Slot],
        controls: Sequence[Callable[[], None]] = (),
        outputs_may_drift: bool = False,
    ) -> None:
        """Settle these lines. Each of `controls` runs one side's control, and is called only if needed.

        Unless the `outputs_may_drift`, as in a training's later steps, they must keep half of their digits.
        """
        self.drift.can_jump |= pair.can_jump
        step = _Step(pair, ledger, self.drift, list(controls), outputs_may_drift)
        by_kind: dict[Kind, list[Slot]] = {kind: [] for kind in KINDS}
        missing: dict[tuple[Gap, str], list[Slot]] = {}
        for slot in slots:
            if pair.real.difference(slot) is None:
                missing.setdefault((_why_missing(pair, slot), slot.role), []).append(slot)
            else:
                by_kind[_kind(slot)].append(slot)
        for (gap, _), lone in missing.items():
            is_rearranged = gap is Gap.MISSING_GRADIENT and _are_rearranged(pair.real, lone)
            for slot in lone:
                ledger.unknown(slot, Gap.ONLY_BY_NORM if is_rearranged else gap)
        self.drift.note_kind("inputs", pair.together([b.slot for _, b in pair.matched("batch")]).gap)
        for kind, differing in by_kind.items():
            if differing:
                step.settle_kind(kind, differing)


class _Step:
    def __init__(
        self,
        pair: Pair,
        ledger: Ledger,
        drift: Drift,
        controls: list[Callable[[], None]],
        outputs_may_drift: bool,
    ) -> None:
        self._watched, self._pair, self._ledger, self._drift = pair, pair.real, ledger, drift
        self._controls, self._outputs_may_drift = controls, outputs_may_drift
        self._dtype = pair.coarsest_precision
        self._floor = output_limit(self._dtype)
        self._flipped = max(
            (d.gap for s in pair.flipped_by_rounding if (d := pair.difference(s))), default=0.0
        )
        # A control starts from one side's batch, its picks and, in a script, its loss's gradient.
        given = [b.slot for _, b in pair.matched("batch", "output_grad") if b.layer == ""]
        has_own_loss = any(side.recording.model for side in pair.sides)
        is_given_alike = not has_own_loss or all(
            not (d := pair.difference(slot)) or d.gap <= control_noise(self._dtype) for slot in given
        )
        self._control_covers_all = is_given_alike and not self._flipped
        # Adam makes a whole step of a gradient's sign. In 16 bits, one small tensor's can then be anything.
        self._by_signs = (
            thresholds.SIGN_GAIN * math.sqrt(control_noise(self._dtype)) if pair.adapts_its_steps else 0.0
        )
        self._together: dict[Hashable, Gap | None] = {}

    def settle_kind(self, kind: Kind, differing: list[Slot]) -> None:
        every = [b.slot for _, b in self._pair.matched() if b.slot in self._ledger and _kind(b.slot) == kind]
        groups: dict[Hashable, list[Slot]] = {}
        for slot in filter(self._is_float, every):
            # A small output matters as much as a large one. A small gradient may be all rounding.
            groups.setdefault(
                (self._pair.model, slot.role, slot.path if _is_answer(slot) else ""), []
            ).append(slot)
        unsettled = set(differing)
        for series, slots in groups.items():
            if own := [slot for slot in slots if slot in unsettled]:
                self._settle_series(kind, series, slots, own)
        gap = self._pair.together([slot for slots in groups.values() for slot in slots]).gap
        self._drift.note_kind(kind, gap if math.isfinite(gap) else 0.0)
        for slot in differing:
            if not self._is_float(slot):
                self._settle_whole_numbers(slot)

    def _is_float(self, slot: Slot) -> bool:
        a, b = (side.entries[slot].tensor for side in self._pair.sides)
        return format_of(b.dtype) is not None and a.shape == b.shape

    def _difference(self, slot: Slot) -> Difference:
        difference = self._pair.difference(slot)
        assert difference is not None
        return difference

    def _settle_series(self, kind: Kind, series: Hashable, slots: list[Slot], differing: list[Slot]) -> None:
        far = []
        for slot in differing:
            gap, limit = self._difference(slot).gap, self._limit_without_noise(slot)
            if gap <= limit:
                self._ledger.agree(slot, gap, limit)
            else:
                far.append(slot)
        while self._controls and any(map(self._beyond_control, far)):
            self._controls.pop(0)()
        together = self._pair.together(slots)
        for slot in far:
            self._settle(kind, series, slot, slots, together)
        if math.isfinite(together.gap):
            self._drift.note(series, together)

    def _limit_without_noise(self, slot: Slot) -> float:
        """Half of the digits, or what arithmetic alone says that rounding can do to this result."""
        difference = self._difference(slot)
        if difference.gap <= self._floor or difference.gap == math.inf:
            return self._floor
        weights = [e.tensor for side in self._pair.sides if (e := side.entries.get(slot.with_role("state")))]
        if slot.role == "update" and (f := format_of(coarsest(each.dtype for each in weights))):
            last_bits = thresholds.WEIGHT_ROUNDINGS * f.unit * self._pair.sketch(weights[-1]).norm
            limit = last_bits / (difference.least_scale or 1.0)
            if not is_multiple(difference, noise=limit / thresholds.WEIGHT_ROUNDINGS):
                return max(self._floor, limit)
        if rounding_of_bias(self._pair, slot, 0) is not None:
            return difference.gap
        return self._floor

    def _control(self, slot: Slot) -> float | None:
        watched = slot.with_role("output") if slot.role == "inference_output" else slot
        is_shared = all(watched in side.entries for side in self._watched.sides)
        control = self._watched.control(watched) if is_shared else None
        return control.rel if control else None

    def _control_limit(self, slot: Slot) -> float | None:
        if (control := self._control(slot)) is None:
            return None
        limit = control * control_margin(self._pair.sides[1].entries[slot].tensor.size)
        if slot.role in ("state", "update"):
            limit = max(limit, min(self._by_signs, thresholds.GROSS))
        return limit * (thresholds.SKETCH_ERROR if self._difference(slot).estimated else 1)

    def _beyond_control(self, slot: Slot) -> Gap | None:
        limit, difference = self._control_limit(slot), self._difference(slot)
        if limit is None or not difference.gap <= limit < math.inf:
            return Gap.BEYOND_CONTROL
        is_large = self._pair.sides[1].entries[slot].tensor.size >= thresholds.FEW_ELEMENTS
        if not is_large or self._is_all_rounding(slot):
            return None
        return Gap.MULTIPLE if is_multiple(difference, self._control(slot) or 0.0) else None

    def _is_all_rounding(self, slot: Slot) -> bool:
        """In the watched pass, which is what the control moved. Without watching, it then has any size."""
        watched = self._watched.difference(slot)
        return (
            watched is not None
            and not watched.identical
            and is_mostly_noise(watched, self._control(slot) or 0.0)
        )

    def _beyond_control_together(self, slots: list[Slot], together: Difference) -> Gap | None:
        """The margin for one tensor is too wide for the whole, where it would let a gross error pass."""
        if together.gap <= thresholds.GROSS:
            return None
        reaches = ((self._control(slot) or 0.0) * self._difference(slot).least_scale for slot in slots)
        control = math.hypot(*reaches) / (together.least_scale or 1.0)
        if is_multiple(together, control):
            return Gap.MULTIPLE
        margin = thresholds.WIDE_CONTROL_MARGIN * (thresholds.SKETCH_ERROR if together.estimated else 1)
        return None if together.gap <= margin * control else Gap.BEYOND_CONTROL

    def _settle(
        self, kind: Kind, series: Hashable, slot: Slot, slots: list[Slot], together: Difference
    ) -> None:
        """For a result that has lost half of its digits."""
        error, limit = self._difference(slot).gap, self._control_limit(slot)
        doubt = self._beyond_control(slot) or self._together_once(series, slots, together)
        if doubt is None and _is_answer(slot) and not self._outputs_may_drift:
            doubt = Gap.MAGNIFIED
        elif doubt and (limit is None or not self._is_covered(kind, series)):
            error, limit = together.gap, self._drift.limit(kind, series, self._dtype, self._flipped)
            doubt = self._drift.doubt(kind, series, together, limit)
        if doubt is None and together.gap > thresholds.GROSS:
            doubt = Gap.ROUNDING_AS_LARGE
        if doubt is None:
            self._ledger.agree(slot, error, limit or 0.0)
            return
        if slot.role == "inference_output" and self._ledger.status(slot.with_role("output")) == "agreed":
            doubt = Gap.INFERENCE
        figures = f"{error:.1e} apart at step {self._pair.step}"
        has_limit = limit and doubt in (Gap.BEYOND_CONTROL, Gap.NO_CONTROL)
        self._ledger.unknown(
            slot, doubt, f"{figures}, against a limit of {limit:.1e}" if has_limit else figures
        )

    def _is_covered(self, kind: Kind, series: Hashable) -> bool:
        """Whether the control has met all that can set these results apart."""
        has_any_sign = kind in ("weights", "updates") and self._by_signs > thresholds.GROSS
        return self._control_covers_all and not has_any_sign and not self._drift.is_lost(kind, series)

    def _together_once(self, series: Hashable, slots: list[Slot], together: Difference) -> Gap | None:
        if series not in self._together:
            self._together[series] = self._beyond_control_together(slots, together)
        return self._together[series]

    def _settle_whole_numbers(self, slot: Slot) -> None:
        """A label or a count flips with the least rounding, so at later steps the other outputs decide."""
        difference = self._difference(slot)
        if difference.gap <= self._floor:
            self._ledger.agree(slot, difference.gap, self._floor)
            return
        has_numbers = any(format_of(e.tensor.dtype) for e in self._pair.sides[1].recording.outputs())
        limit = flip_limit(self._pair.sides[1].entries[slot].tensor.size, self._drift.widest("outputs"))
        is_slight = self._outputs_may_drift and difference.gap <= limit
        may_flip = has_numbers and not difference.mismatched and (is_slight or not _is_answer(slot))
        self._ledger.unknown(slot, Gap.FLIPPED_WHOLE_NUMBERS if may_flip else Gap.OTHER_WHOLE_NUMBERS)


def _why_missing(pair: Pair, slot: Slot) -> Gap:
    """For a result that one side lacks, or of which it holds only a checksum."""
    a, b = (side.recording for side in pair.sides)
    holder = b if slot in pair.sides[1].entries else a
    if holder.holds_state and not (a.holds_state and b.holds_state) and slot.role in ("output", "state"):
        return Gap.FORMAT_1
    if slot.is_carried:
        return Gap.OTHER_CACHE
    if slot.role in ("output", "inference_output") and not slot.is_effect:
        return Gap.MISSING_OUTPUT
    is_trained = slot.role == "param_grad" or (
        slot.role == "update" and a.role("update") and b.role("update")
    )
    # Where an index flipped, one side may not have called that expert at all.
    has_other_calls = bool(pair.structure.extra or pair.structure.reordered) and pair.index_flipped
    return Gap.MISSING_GRADIENT if is_trained and not has_other_calls else Gap.ONE_SIDED_DETAIL
