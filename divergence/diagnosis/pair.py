"""One step of two sides, slot by slot."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from divergence.diagnosis import align
from divergence.numerics import sketch
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.measure import IDENTICAL, Difference, measure
from divergence.spec import Tolerance
from divergence.terms import TOTALS, CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, Recording, Store, Stored


class Index:
    """A recording, arranged by the call whose own code made or received each tensor."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.calls = {call.key: call for call in recording.calls}
        self.entries = recording.slots()
        self.places = {entry.slot: place for place, entry in enumerate(recording.entries)}
        self.made: dict[tuple[CallKey, str], list[Entry]] = {}
        self.children: dict[CallKey, list[Call]] = {}
        self._received: dict[tuple[CallKey, str], list[Entry]] = {}
        for call in recording.calls[1:]:
            self.children.setdefault(recording.calls[call.parent].key, []).append(call)
        for entry in recording.entries:
            key = CallKey(entry.layer, entry.call)
            if entry.is_own_work:
                self.made.setdefault((recording.calls[entry.owner].key, entry.phase), []).append(entry)
            if entry.role in TOTALS and entry.owner >= 0:
                self._received.setdefault((recording.calls[entry.owner].key, "backward"), []).append(entry)
            elif entry.role in ("input", "draw"):
                self._received.setdefault((key, "forward"), []).append(entry)
            elif entry.role == "output" and key in self.calls and self.calls[key].parent >= 0:
                parent = recording.calls[self.calls[key].parent].key
                self._received.setdefault((parent, "forward"), []).append(entry)

    def operands(self, key: CallKey, phase: str, before: Slot | None = None) -> list[Entry]:
        """What a call's own code worked on: inputs, children's outputs and, in backward, gradients."""
        forward = self._received.get((key, "forward"), [])
        received = forward + self._received.get((key, "backward"), []) if phase == "backward" else forward
        if before not in self.places:
            return received
        return [entry for entry in received if self.places[entry.slot] < self.places[before]]

    def order(self, call: Call, phase: str, after: int | None, slot: Slot | None = None) -> float:
        """When something happened within its pass: by the children done before it, else by its tensor."""
        children = self.children.get(call.key, [])
        if after is None and phase == "forward" and slot in self.places:
            return self.places[slot]
        if after is None:  # backward: a gradient for a child's output was made after that child ran forward
            words = slot.path.split() if slot else []
            after = int(words[1]) + 1 if words[:1] == ["child"] and words[1].isdigit() else 0
        position = children[min(after, len(children)) - 1].stop - 0.5 if after and children else call.start
        return -position if phase == "backward" else position


def label(slot: Slot, owner: CallKey) -> str:
    """A tensor of the call `owner`, in words."""
    path = slot.path
    if slot.role == "grad":
        if path.startswith("child "):
            return "the gradient of a child's output"
        name = path.replace(":", " ").lstrip("/").strip()
        return f"the gradient of {'its input' if name == 'input 0' else name}"
    if slot.role == "input" and slot[:2] != owner:
        return f"what it passes to {slot.layer}"
    if slot.role in ("index", "picked"):
        return f"the {'indices' if slot.role == 'index' else 'values'} from {path.split()[0]}"
    if slot.is_effect:
        return f"its {'buffer' if path.startswith('@buffer') else 'argument'} {path.partition('.')[2]}"
    return f"its {slot.role.replace('_grad', ' gradient')} {path}".strip()


class Pair:
    def __init__(
        self, a: Recording, b: Recording, store: Store, step: int = 0, tolerance: Tolerance | None = None
    ):
        self.sides = Index(a), Index(b)
        self.store, self.step, self.tolerance = store, step, tolerance
        self.structure = align.structure(a, b)
        self.estimated = False
        self._measured: dict[tuple[object, ...], Difference] = {}

    def reindexed(self) -> Pair:
        """The same pair, after entries were added to its recordings."""
        pair = Pair(self.sides[0].recording, self.sides[1].recording, self.store, self.step, self.tolerance)
        pair._measured = self._measured
        return pair

    @cached_property
    def shared(self) -> list[Call]:
        """The calls that both sides made, as side 1 describes them."""
        return [call for call in self.sides[1].recording.calls if call.key in self.sides[0].calls]

    def matched(self, *roles: str) -> Iterator[tuple[Entry, Entry]]:
        for entry in self.sides[1].recording.entries:
            if (not roles or entry.role in roles) and (other := self.sides[0].entries.get(entry.slot)):
                yield other, entry

    @cached_property
    def first_difference(self) -> Entry | None:
        """The first entry whose bits differ. A `whole_grad` depends on the kernels, so it does not count."""
        differing = (b for a, b in self.matched() if not same(a.tensor, b.tensor) and b.role != "whole_grad")
        return min(differing, key=lambda e: e.phase != "setup", default=None)

    def difference(self, slot: Slot, ulp: bool = False) -> Difference | None:
        """Both sides running free; an estimate from sketches, or None if there is nothing to go by."""
        a, b = (side.entries.get(slot) for side in self.sides)
        return self.between(a.tensor, b.tensor, ulp) if a and b else None

    def between(self, a: Stored, b: Stored, ulp: bool = False) -> Difference | None:
        if same(a, b):
            return IDENTICAL
        if a.shape != b.shape:
            return Difference(mismatched=True, violates=True)
        key = a.checksum, a.dtype, b.checksum, b.dtype, a.shape
        known = self._measured.get(key)
        if known is not None and (known.ulp or not ulp or known.estimated):
            return known
        if a.ref and b.ref:
            found = measure(
                self.store.get(a), self.store.get(b), ulp=ulp, screen=np.inf, tolerance=self.tolerance
            )
        elif (a.ref or a.sketch) and (b.ref or b.sketch):
            found = sketch.estimate(self.sketch(a), self.sketch(b))
            self.estimated = True
        else:
            return None
        self._measured[key] = found
        return found

    def sketch(self, stored: Stored) -> np.ndarray:
        return sketch.unpack(stored.dtype, stored.sketch or sketch.sketch(self.store.get(stored)))

    def inherited(self, key: CallKey, phase: str, before: Slot | None = None) -> float:
        """The largest free-running error among a call's operands, or those it had `before` a result."""
        found = (self.difference(entry.slot) for entry in self.sides[1].operands(key, phase, before))
        return max((d.rel for d in found if d), default=0.0)

    def precision(self, key: CallKey, *dtypes: str) -> str | None:
        """The dtype whose rounding a call may show. One that only one side uses inside is no excuse."""
        a, b = (side.calls.get(key) for side in self.sides)
        calls = [call for call in (a, b) if call]
        inner = [f for call in calls if (f := format_of(call.inner))]
        both = max(inner, key=lambda f: f.mantissa).name if len(inner) == len(calls) > 0 else None
        return coarsest([*(call.dtype for call in calls), both, *dtypes])

    def finding(self, call: Call, phase: str, cause: str, **fields: object) -> Finding:
        fields.setdefault("order", call.start)
        return Finding(
            call.layer,
            call.call,
            phase,
            cause,
            self.step,
            type=call.type,
            source=call.source,
            **fields,  # type: ignore[arg-type]
        )


def same(a: Stored, b: Stored) -> bool:
    return (
        bool(a.checksum)
        and (a.checksum, a.dtype, a.shape) == (b.checksum, b.dtype, b.shape)
        and (a.sha256 == b.sha256 or None in (a.sha256, b.sha256))
    )


def is_poisoned(index: Index, store: Store, key: CallKey, phase: str) -> bool:
    """Whether a call was handed NaN or inf. In the forward pass, -inf is only a mask."""
    for entry in index.operands(key, phase):
        if entry.tensor.ref and format_of(entry.tensor.dtype):
            values = store.get(entry.tensor).values()
            if (np.isnan(values) | (values == np.inf)).any():
                return True
    return False
