"""Pairs the gradients of two models whose forward passes agree, and says where they part. Both ran free."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from divergence.diagnosis.align.by_value import Match, as_its_partner, in_the_shape_of
from divergence.diagnosis.checks.coverage import BACKWARD
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import Index, listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit, control_margin, output_limit
from divergence.terms import Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Entry, Recording, Store, is_result, state_name


def _total(index: Index, entry: Entry) -> Entry | None:
    return index.entries.get(entry.slot.with_role("input_grad" if entry.role == "input" else "output_grad"))


def _same_weights(a: Index, b: Index) -> list[tuple[Entry, Entry]]:
    """The gradients of parameters that have the same name and values, or values that no other has."""

    def trained(index: Index) -> list[tuple[Entry, str]]:
        by_point = {entry.point: entry for entry in reversed(index.recording.role("param_grad"))}
        held = ((entry, index.entries.get(entry.slot.with_role("state"))) for entry in by_point.values())
        return [(entry, f"{state.tensor.shape} {state.tensor.checksum}") for entry, state in held if state]

    mine, theirs = trained(a), trained(b)
    counts = Counter(values for _, values in mine + theirs)
    by_name, by_values = {(e.slot, v): e for e, v in theirs}, {v: e for e, v in theirs if counts[v] == 2}
    found = ((entry, by_name.get((entry.slot, values)) or by_values.get(values)) for entry, values in mine)
    return [(entry, other) for entry, other in found if other]


def _cut_off(a: Index, b: Index, pair: Pair) -> tuple[int, Entry] | None:
    """A gradient that only one side has, of an input or of a weight that both sides train."""
    for side, (mine, theirs) in enumerate(((a, b), (b, a))):
        reached = {(e.layer, e.path) for e in theirs.recording.role("param_grad")}
        states = [e for e in theirs.recording.role("state") if e.requires_grad]
        without = {e.tensor.checksum for e in states} - {
            e.tensor.checksum for e in states if (e.layer, e.path) in reached
        }
        given = [e for e in theirs.recording.role("input") if e.owner < 0 and e.point is not None]
        without |= {entry.tensor.checksum for entry in given if not _total(theirs, entry)}
        for entry in mine.recording.role("param_grad", "input_grad"):
            values = mine.entries.get(
                entry.slot.with_role("state" if entry.role == "param_grad" else "input")
            )
            is_end = values and (entry.role == "param_grad" or values.owner < 0)
            if values and is_end and values.tensor.checksum in without and pair.sketch(entry.tensor).norm:
                return side, entry
    return None


def _same_upstream(pair: Pair) -> bool:
    """Whether both backward passes began at the outputs, with the same gradients but for a cast."""
    mine, theirs = (
        side.recording.role("upstream") or [e for e in side.recording.role("output_grad") if not e.layer]
        for side in pair.sides
    )

    def is_alike(a: Entry, b: Entry) -> bool:
        difference = pair.between(a.tensor, in_the_shape_of(a.tensor, b.tensor, pair.store))
        rounding = Limit.nominal(coarsest([a.tensor.dtype, b.tensor.dtype]))
        is_same_place = a.path == b.path or not (a.slot.is_effect or b.slot.is_effect)
        return is_same_place and difference is not None and difference.gap <= 2 * rounding.rel

    return 0 < len(mine) == len(theirs) and all(any(is_alike(a, b) for b in theirs) for a in mine)


def _unreached(index: Index) -> list[Entry]:
    """The weights that a model reads and would train, but that its backward pass does not reach."""
    used = {name for call in index.recording.calls for name in call.uses}
    weights = (
        e for e in index.recording.role("state") if e.requires_grad and state_name(e.layer, e.path) in used
    )
    return [entry for entry in weights if entry.slot.with_role("param_grad") not in index.entries]


def _without_equal_weights(index: Index, paired: list[Entry]) -> list[Entry]:
    """One gradient for each parameter that the other model does not hold as it is."""
    compared = {entry.point for entry in paired}
    return list({e.point: e for e in index.recording.role("param_grad") if e.point not in compared}.values())


def _norm(pair: Pair, entries: Iterable[Entry]) -> float:
    return math.hypot(*(pair.sketch(entry.tensor).norm for entry in entries))


class GradientPairs:
    """`ends` are the gradients of inputs and weights. A tensor on the way may have other users in the other
    model, so the gradients `between` only show where a difference begins.
    """

    def __init__(self, a: Recording, b: Recording, match: Match, store: Store) -> None:
        self._pair, self._store = Pair(a, b, store), store
        self._a, self._b = self._pair.sides
        self.ends, self._between = _same_weights(self._a, self._b), list[tuple[Entry, Entry]]()
        self._lone = [
            _without_equal_weights(side, [both[n] for both in self.ends])
            for n, side in enumerate(self._pair.sides)
        ]
        for place, entry in match.pairs():
            mine, theirs = _total(self._a, a.entries[place]), _total(self._b, entry)
            if mine and theirs and (mine.tensor.shape == theirs.tensor.shape or theirs.tensor.ref):
                tensor = as_its_partner(entry, mine, theirs.tensor, store)
                theirs = replace(theirs, tensor=tensor)
                (self.ends if a.entries[place].owner < 0 else self._between).append((mine, theirs))
        self.ends = self.ends or self._between[:1]

    def enter_obstacles(self, ledger: Ledger) -> bool:
        """Whether anything stands in the way of comparing the gradients."""
        if not _same_upstream(self._pair):
            ledger.skip(BACKWARD, Gap.OTHER_UPSTREAM)
        elif found := self._cut():
            ledger.add([found])
        elif not self.ends:
            ledger.skip(BACKWARD, Gap.NO_SHARED_GRADIENT)
        else:
            return False
        return True

    def _cut(self) -> Finding | None:
        pair, root = self._pair, self._a.recording.calls[0]
        if cut := _cut_off(self._a, self._b, pair):
            side, entry = cut
            call = self._a.calls.get(entry.slot.call_key, root) if side == 0 else root
            what = (
                state_name(entry.layer, entry.path) if entry.role == "param_grad" else f"input {entry.path}"
            )
            detail = (
                f"only side {side} sends a gradient back to {what}, as if the other detached what follows"
            )
            return pair.finding(call, "backward", "code", detail=detail, confirmed=True)
        unreached = [_unreached(side) for side in pair.sides]
        sizes = [sum(entry.tensor.size for entry in entries) for entries in unreached]
        side = sizes.index(max(sizes))
        if sizes[0] == sizes[1] or not _norm(pair, self._lone[1 - side]):
            return None
        trained, cut_off = (
            listed([state_name(e.layer, e.path) for e in each])
            for each in (self._lone[1 - side], unreached[side])
        )
        detail = (
            f"side {1 - side} trains {trained}, and no gradient reaches {cut_off} on side {side}, "
            "as if it were detached"
        )
        return pair.finding(root, "backward", "code", detail=detail)

    def enter_rearranged(self, ledger: Ledger, dtype: str | None) -> None:
        """Weights that were only fused, split or transposed have gradients of the same norm and sum."""
        if not self._lone[0]:
            return
        pair, what = (
            self._pair,
            f"the gradients of {listed([state_name(e.layer, e.path) for e in self._lone[0]])}",
        )
        states = (
            (side.entries.get(e.slot.with_role("state")) for e in lone)
            for side, lone in zip(pair.sides, self._lone)
        )
        weights = [_norm(pair, filter(None, entries)) for entries in states]
        if not math.isclose(*weights, rel_tol=Limit.nominal(dtype).rel):
            ledger.skip(what, Gap.OTHER_WEIGHTS)
            return
        figures = [[_norm(pair, lone)] for lone in self._lone]
        if all(entry.tensor.ref for lone in self._lone for entry in lone):
            for own, lone in zip(figures, self._lone):
                own.append(sum(float(self._store.get(entry.tensor).wide().real.sum()) for entry in lone))
        everything = _norm(pair, self._a.recording.role("param_grad"))
        noise = Limit.nominal(dtype).rel * everything + math.hypot(
            *(self._reach(entry) for entry in self._lone[0])
        )
        if math.dist(*figures) > max(
            thresholds.GROSS * min(math.hypot(*own) for own in figures), thresholds.CLEARLY * noise
        ):
            ledger.skip(what, Gap.REARRANGED_GRADIENTS)
        else:
            ledger.skip(what, Gap.ONLY_BY_NORM)

    def _reach(self, entry: Entry) -> float:
        control = self._a.recording.first_of(entry).control
        return control.rel * self._pair.sketch(entry.tensor).norm if control else 0.0

    def as_entries(self) -> list[tuple[Entry, Entry]]:
        """Under the first model's names, each with its side's control."""
        found = []
        for mine, theirs in self.ends:
            slot = mine.slot if is_result(mine.slot) else Slot("", 0, "input_grad", f"of {mine.layer}")
            a, b = self._a.recording.first_of(mine), self._b.recording.first_of(theirs)
            found.append(
                (Entry(*slot, mine.tensor, control=a.control), Entry(*slot, theirs.tensor, control=b.control))
            )
        return found

    def where_they_part(self, wrong: Collection[int], dtype: str | None) -> Finding:
        """Behind the last gradient that still agrees. `wrong` are positions in `ends`."""
        a, pair, leader = self._a, self._pair, self._a.recording

        def limit(mine: Entry, theirs: Entry) -> Limit:
            found = Limit(output_limit(coarsest([dtype, mine.tensor.dtype, theirs.tensor.dtype])))
            for side, entry in zip(pair.sides, (mine, theirs)):
                if control := side.recording.first_of(entry).control:
                    found |= control * control_margin(entry.tensor.size)
            return found

        def differs(mine: Entry, theirs: Entry) -> bool:
            difference = pair.between(mine.tensor, theirs.tensor)
            return difference is None or difference.gap > min(limit(mine, theirs).rel, thresholds.GROSS)

        apart = [self.ends[position] for position in wrong]
        first_wrong = min(a.places[mine.slot] for mine, _ in apart)
        earlier = [both for both in self._between if a.places[both[0].slot] < first_wrong]
        agreed = max((a.places[both[0].slot] for both in earlier if not differs(*both)), default=-1)
        after = [both for both in earlier + apart if a.places[both[0].slot] > agreed]
        mine, theirs = min(after, key=lambda both: a.places[both[0].slot])
        maker = next((entry for entry in leader.role("grad") if entry.point == mine.point), None)
        call = leader.calls[maker.owner if maker else 0]
        found = Pair(leader, leader, self._store).finding(
            call, "backward", "code", maker.slot if maker else None
        )
        detail = (
            "the forward passes agree, but the gradients part here, as if one model detached or scaled them"
        )
        return replace(
            found,
            detail=detail,
            difference=pair.between(mine.tensor, theirs.tensor, ulp=True),
            limit=limit(mine, theirs),
        )
