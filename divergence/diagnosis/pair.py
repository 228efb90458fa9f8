"""One step of two sides, slot by slot."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from divergence.diagnosis.align import by_name
from divergence.diagnosis.index import Index
from divergence.numerics import sketch
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import IDENTICAL, Difference, count_nonfinite, has_nan, measure, together
from divergence.numerics.padding import Padding, is_other_spelling
from divergence.reasons import OF_A_SCRIPT, Reason
from divergence.spec import Tolerance
from divergence.terms import OUTSIDE, CallKey, Phase, Role, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, Recording, Store, Stored, is_result


class Pair:
    def __init__(
        self,
        a: Recording,
        b: Recording,
        store: Store,
        step: int = 0,
        tolerance: Tolerance | None = None,
        part: int = 0,
    ):
        self.sides = Index(a), Index(b)
        self.store, self.step, self.tolerance = store, step, tolerance
        self.part, self.model, self.named = part, b.model, b.named
        self.called = b.model, b.prefix  # which model of a script, and which part of it
        self.structure = by_name.structure(a, b)
        self.padding = a.padding if a.padding == b.padding else None
        self.estimated = False
        self._measured: dict[tuple[object, ...], tuple[Difference | None, bool, bool]] = {}

    @cached_property
    def shared(self) -> list[Call]:
        """The calls that both sides made, as side 1 describes them."""
        return [call for call in self.sides[1].recording.calls if call.key in self.sides[0].calls]

    def matched(self, *roles: Role) -> Iterator[tuple[Entry, Entry]]:
        for entry in self.sides[1].recording.entries:
            if (not roles or entry.role in roles) and (other := self.sides[0].entries.get(entry.slot)):
                yield other, entry

    @cached_property
    def first_difference(self) -> Entry | None:
        """The first entry whose bits differ. A `whole_grad` depends on the kernels, so it does not count."""
        differing = (b for a, b in self.matched() if not same(a.tensor, b.tensor) and b.role != "whole_grad")
        return min(differing, key=lambda e: e.phase != "setup", default=None)

    @cached_property
    def real(self) -> Pair:
        """The same step with the results that each side gives when nothing watches it."""
        a, b = (side.recording.as_shipped() for side in self.sides)
        if a is self.sides[0].recording and b is self.sides[1].recording:
            return self
        return Pair(a, b, self.store, self.step, self.tolerance, self.part)

    @property
    def results_differ(self) -> bool:
        return self.real is not self and any(
            not same(a.tensor, b.tensor) for a, b in self.real.matched() if is_result(b.slot)
        )

    @property
    def has_estimated_outputs(self) -> bool:
        return self.estimated and any(
            not e.tensor.ref for side in self.sides for e in side.recording.outputs()
        )

    @cached_property
    def flipped_by_rounding(self) -> list[Slot]:
        """The indices that the model used and that differ, though the values that they pick hardly do."""
        used = {
            side.recording.entries[place].slot for side in self.sides for place in side.recording.used_indices
        }
        flipped = (
            b.slot for a, b in self.matched("index") if b.slot in used and not same(a.tensor, b.tensor)
        )
        limit = output_limit(self.coarsest_precision)
        return [
            s for s in flipped if (picked := self.difference(s.with_role("picked"))) and picked.rel <= limit
        ]

    @cached_property
    def index_flipped(self) -> bool:
        return any(not same(a.tensor, b.tensor) for a, b in self.matched("index"))

    def own_work(self, key: CallKey, phase: Phase) -> list[tuple[Entry, Entry]]:
        """What a call's own code made on either side, where both sides have it."""
        a, b = (side.entries for side in self.sides)
        slots = dict.fromkeys(e.slot for side in self.sides[::-1] for e in side.made.get((key, phase), []))
        return [(a[slot], b[slot]) for slot in slots if slot in a and slot in b]

    def last_place(self, work: list[tuple[Entry, Entry]]) -> int:
        return max((self.sides[1].places[b.slot] for _, b in work), default=0)

    def difference(self, slot: Slot, ulp: bool = False, rows: bool = False) -> Difference | None:
        """Both sides running free; an estimate from sketches, or None if there is nothing to go by."""
        a, b = (side.entries.get(slot) for side in self.sides)
        padding = self.padding if slot.role not in ("state", "update", "param_grad", "plain_grad") else None
        return self.between(a.tensor, b.tensor, ulp, rows, padding) if a and b else None

    def between(
        self, a: Stored, b: Stored, ulp: bool = False, rows: bool = False, padding: Padding | None = None
    ) -> Difference | None:
        """`rows` also asks for the worst element, the worst row and the lean."""
        if not rows and b.measured and b.measured.against == a.checksum:
            return b.measured.difference
        if not rows and a.measured and a.measured.against == b.checksum:
            return a.measured.difference.reversed()
        if same(a, b):
            return IDENTICAL
        if a.shape != b.shape:
            return Difference(mismatched=True, violates=True)
        if not (a.ref or a.sketch) or not (b.ref or b.sketch):
            return None
        if padding and (padding.padded(a.shape) is None or is_other_spelling(a.dtype, b.dtype)):
            padding = None
        key = a.checksum, a.dtype, b.checksum, b.dtype, a.shape, padding
        known, had_ulp, had_rows = self._measured.get(key, (None, False, False))
        if known is None or ulp > had_ulp or rows > had_rows:
            ulp, rows = ulp or had_ulp, rows or had_rows
            if a.ref and b.ref:
                x, y = (padding.filled(self.store.get(t)) if padding else self.store.get(t) for t in (a, b))
                known = measure(x, y, ulp=ulp, screen=0 if rows else math.inf, tolerance=self.tolerance)
            else:
                known = self._estimate(a, b, padding)
            self._measured[key] = known, ulp, rows
        return known

    def _estimate(self, a: Stored, b: Stored, padding: Padding | None) -> Difference:
        self.estimated = True
        if is_other_spelling(a.dtype, b.dtype):  # the same mask hides as many positions
            flags, numbers = (self.sketch(t) for t in sorted((a, b), key=lambda t: t.dtype != "bool"))
            if round(flags.norm**2) == a.size - numbers.skipped and not numbers.norm:
                return IDENTICAL
        if padding and all(t.unpadded or t.ref for t in (a, b)):
            real = (t.unpadded or sketch.sketch(padding.filled(self.store.get(t))) for t in (a, b))
            return sketch.estimate(*(sketch.unpack(t.dtype, text) for t, text in zip((a, b), real)))
        texts = [(t.sketch, t.bulk) if t.sketch else sketch.sketches(self.store.get(t)) for t in (a, b)]
        wholes, bulks = (
            [sketch.unpack(t.dtype, text) for t, text in zip((a, b), pair) if text] for pair in zip(*texts)
        )
        if (
            len(bulks) == 2 and bulks[0].skipped == bulks[1].skipped
        ):  # what stands beside the masks and sentinels
            return replace(sketch.estimate(*wholes), row=sketch.estimate(*bulks).gap)
        return sketch.estimate(*wholes)

    def control(self, slot: Slot) -> Limit | None:
        """How far either side's rounding control moved a tensor, on the scale of the smaller of the two."""
        controls = [side.entries[slot].control for side in self.sides]
        if not any(controls) or (difference := self.difference(slot)) is None:
            return None
        norms = difference.scale, difference.other_scale
        found = [c * (norm / min(norms) if all(norms) else 1) for c, norm in zip(controls, norms) if c]
        return found[0] | found[-1]

    def sketch(self, stored: Stored) -> sketch.Sketch:
        return sketch.unpack(stored.dtype, stored.sketch or sketch.sketch(self.store.get(stored)))

    def finite_count(self, stored: Stored) -> int | None:
        if stored.ref:
            array = self.store.get(stored)
            return array.flat().size - count_nonfinite(array)
        return max(stored.size - self.sketch(stored).skipped, 0) if stored.sketch else None

    def both_have_nan(self, slot: Slot) -> bool:
        tensors = [side.entries[slot].tensor for side in self.sides]
        return all(tensor.ref and has_nan(self.store.get(tensor)) for tensor in tensors)

    def together(self, slots: Iterable[Slot]) -> Difference:
        """These tensors as if they were one. Those that cannot be measured are left out."""
        known = {slot: difference for slot in slots if (difference := self.difference(slot))}
        if all(difference.identical for difference in known.values()):
            return IDENTICAL
        for slot, difference in known.items():
            tensor = self.sides[0].entries[slot].tensor
            if difference.identical and (tensor.ref or tensor.sketch):
                norm = self.sketch(tensor).norm
                known[slot] = replace(difference, scale=norm, other_scale=norm)
        return together(known.values())

    def pooled(self, role: Role, slots: Collection[Slot] | None = None) -> float:
        """One relative L2 distance for all the floating results of a role, or for these of them."""
        floats = (b.slot for a, b in self.matched(role) if is_result(b.slot) and format_of(a.tensor.dtype))
        return self.together(slot for slot in floats if slots is None or slot in slots).rel

    def inherited(self, key: CallKey, phase: Phase, before: Slot | None = None) -> float:
        """The largest free-running error among a call's operands, or those it had `before` a result."""
        found = (self.difference(entry.slot) for entry in self.sides[1].operands(key, phase, before))
        return max((d.rel for d in found if d), default=0.0)

    def precision(self, key: CallKey) -> str | None:
        """The dtype that a call computes in. What it is handed counts only if the sides differ in that."""
        calls = [side.calls[key] for side in self.sides if key in side.calls]
        handed = {call.dtype for call in calls}
        return coarsest([*(call.inner or call.dtype for call in calls), *(handed if len(handed) > 1 else ())])

    def result_precision(self, key: CallKey, slot: Slot) -> str:
        """The dtype whose rounding one result of a call may show."""
        return (
            coarsest([self.precision(key), *(side.entries[slot].tensor.dtype for side in self.sides)])
            or "float32"
        )

    @cached_property
    def coarsest_precision(self) -> str | None:
        return coarsest(self.precision(call.key) for call in self.shared)

    @cached_property
    def can_jump(self) -> bool:
        """Whether the model picks indices or has thresholds, which a last bit can flip."""
        return any(
            side.recording.used_indices or traits.can_jump(*side.recording.calls) for side in self.sides
        )

    @property
    def adapts_its_steps(self) -> bool:
        return any(traits.adapts_its_steps(side.recording.optimizer) for side in self.sides)

    @property
    def whole_model(self) -> Call:
        """Where a script's own doings are reported, also when this call ran only a part of the model."""
        recording = self.sides[1].recording
        root = replace(recording.calls[0], source=None)
        return replace(root, layer=OUTSIDE, type=self.model) if recording.prefix else root

    def finding(
        self, call: Call, phase: Phase, reason: Reason, slot: Slot | None = None, **fields: Any
    ) -> Finding:
        """A finding in `call`, about its tensor at `slot` if one is given."""
        fields.setdefault("order", call.start)
        if slot is not None:
            fields["tensor"] = self.sides[slot in self.sides[1].entries].label(slot, call.key)
        line = self.sides[1].recording.script_line
        is_around_the_model = reason == "inputs" or reason in OF_A_SCRIPT
        return Finding(
            call.layer,
            call.call,
            phase,
            reason,
            self.step,
            part=self.part,
            model=self.model,
            type=call.type,
            source=line if line and (is_around_the_model or not call.source) else call.source,
            script_line=line,
            **fields,
        )


def same(a: Stored, b: Stored) -> bool:
    return (
        bool(a.checksum)
        and (a.checksum, a.dtype, a.shape) == (b.checksum, b.dtype, b.shape)
        and (a.sha256 == b.sha256 or None in (a.sha256, b.sha256))
    )
