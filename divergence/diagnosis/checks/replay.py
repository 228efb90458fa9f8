"""Whether each call's own error is within its noise floor. A guided pass gives both sides the same inputs."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from divergence.diagnosis.checks import setup
from divergence.diagnosis.checks.bias_gradients import rounding_of_bias
from divergence.diagnosis.checks.earlier_calls import EarlierCalls
from divergence.diagnosis.checks.noise_floor import NoiseFloor, Values, limits_without_float64
from divergence.diagnosis.explain import causes, rounding
from divergence.diagnosis.explain.experiments import Experimenter, WrongResults
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import is_poisoned
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair
from divergence.errors import DivergenceError, ReplayError
from divergence.numerics import thresholds
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit, output_limit, piece_share
from divergence.numerics.measure import Difference, measure
from divergence.numerics.pattern import pattern
from divergence.reasons import Reason
from divergence.sides.base import Pass
from divergence.spec import Variant
from divergence.terms import CallKey, Phase, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Diagnosis, Entry


@dataclass
class Suspect:
    """The results of one call's pass that differ by more than the least limit."""

    calls: list[Call]  # as each side made it
    phase: Phase
    differences: dict[Slot, Difference]
    dtypes: dict[Slot, str]  # whose rounding each result may show
    values: list[Values]  # each side's
    limits: dict[Slot, Limit]
    truth: Values = field(default_factory=dict)  # in float64, if the call runs there

    @property
    def key(self) -> CallKey:
        return self.calls[0].key

    @property
    def line(self) -> CallPhase:
        return self.key, self.phase

    def symptom(self, side: int, slots: Collection[Slot]) -> WrongResults:
        mine, other = ({slot: self.values[s][slot] for slot in slots} for s in (side, 1 - side))
        return WrongResults(self.calls[side], self.phase, mine, [other], self.limits)


class ReplayCheck:
    """`pair` and `passes` hold the leader's pass and the follower's guided one, in the order of the sides."""

    def __init__(self, pair: Pair, free: Pair, passes: list[Pass], lead: int, ledger: Ledger) -> None:
        self._pair, self._free, self._passes, self._lead, self._ledger = pair, free, passes, lead, ledger
        self._leader, self._guided = pair.sides[lead], pair.sides[1 - lead]
        self._infos = [done.info for done in passes]
        self._tf32_seen = self._nonfinite_seen = False
        self._earlier = EarlierCalls()
        self._replayed: set[Slot] = set()  # they had other shapes in the guided pass

    def run(self, excused: Collection[CallKey]) -> None:
        ledger, found = self._ledger, dict[CallPhase, list[Finding]]()
        lines = [line for line in ledger.calls if all(line[0] in side.calls for side in self._pair.sides)]
        # In the order of the results, so that the first inf or NaN is met before what it spoils.
        for line in sorted(lines, key=self._when):
            (key, phase), compared = line, self._compared(line)
            has_other_shapes = any(
                e.slot in self._replayed or (e.own_error and e.own_error.mismatched)
                for e in self._given(key, phase)
            )
            if has_other_shapes and key not in excused and not self._replay_on_leaders(key, phase, compared):
                ledger.unknown(line, Gap.OTHER_SHAPES)
                continue
            errors = (e.own_error for e in compared if e.own_error and e.role != "index")
            ledger.measure(line, max(((d.reversed() if self._lead else d).rel for d in errors), default=0.0))
            if key not in excused and ledger.status(line) != "inherited":
                found[line] = self._examine(line, compared)
        for key in dict.fromkeys(key for key, _ in found):
            forward, backward = found.get((key, "forward"), []), found.get((key, "backward"), [])
            self._ledger.add(causes.with_backward(forward, backward))

    def _compared(self, place: CallPhase) -> list[Entry]:
        return [entry for entry in self._guided.made.get(place, []) if entry.own_error]

    def _when(self, place: CallPhase) -> int:
        entries = sorted(self._compared(place), key=lambda e: not (e.own_error and e.own_error.nonfinite))
        return self._guided.places[entries[0].slot] if entries else 0

    def _examine(self, line: CallPhase, entries: list[Entry]) -> list[Finding]:
        (key, phase), tolerance = line, self._pair.tolerance
        differing = {e.slot: e.own_error for e in entries if e.own_error and not e.own_error.identical}
        asked = {s: d for s, d in differing.items() if s.role != "index" and (d.violates or not tolerance)}
        dtypes = {slot: self._pair.result_precision(key, slot) for slot in asked}
        least = {slot: Limit.nominal(dtypes[slot] if self._is_float(slot) else None) for slot in asked}
        over = {slot: difference for slot, difference in asked.items() if not least[slot].admits(difference)}
        if any(difference.nonfinite for difference in over.values()):
            if self._nonfinite_seen and is_poisoned(self._leader, self._pair.store, key, phase):
                self._ledger.inherit(line)
                return []
            self._nonfinite_seen = True
        calls = [side.calls[key] for side in self._pair.sides]
        if over and self._has_unshared_draws(calls):
            self._ledger.unknown(line, Gap.COMPILED_DRAWS)
            return []
        found = self._held_to_limits(calls, phase, asked, dtypes, least)
        if not found and tolerance and asked:
            base = self._finding(calls[0], phase, list(asked), least[next(iter(asked))])
            detail = f"the difference is rounding, but it breaks {tolerance}"
            found = [replace(base, reason="tolerance", detail=detail, confirmed=True)]
        if found:
            self._ledger.inherit(line)  # the findings that are kept mark it as diverged
        flips = (slot for slot in differing if slot.role == "index")
        return found or [tie for slot in flips if (tie := rounding.tie(self._free, slot, confirmed=True))][:1]

    def _held_to_limits(
        self,
        calls: list[Call],
        phase: Phase,
        asked: dict[Slot, Difference],
        dtypes: dict[Slot, str],
        least: dict[Slot, Limit],
    ) -> list[Finding]:
        line, loads = (calls[0].key, phase), {slot: least[slot].load(d) for slot, d in asked.items()}
        over = {slot: asked[slot] for slot, load in loads.items() if load > 1}
        sums = [rounding_of_bias(self._pair, slot, self._lead) for slot in over]
        if None in sums:
            values = [
                {s: self._pair.store.get(side.entries[s].tensor) for s in over} for side in self._pair.sides
            ]
            return self._size_up(Suspect(calls, phase, over, {s: dtypes[s] for s in over}, values, least))
        self._ledger.measure(line, limit=max(filter(None, sums), default=0.0))
        self._ledger.agree(line, max((load for load in loads.values() if load <= 1), default=0.0), 1.0)
        return []

    def _has_unshared_draws(self, calls: list[Call]) -> bool:
        eager = [(side, call) for side, call in zip(self._free.sides, calls) if not traits.is_one_piece(call)]
        spans = (
            side.recording.entries[side.calls[call.key].start : side.calls[call.key].stop]
            for side, call in eager
        )
        return len(eager) == 1 and any(entry.role == "draw" for span in spans for entry in span)

    def _given(self, key: CallKey, phase: Phase) -> list[Entry]:
        """The first entries of the tensors that a call worked on. Those hold the measurements."""
        return [self._guided.recording.first_of(entry) for entry in self._guided.operands(key, phase)]

    def _replay_on_leaders(self, key: CallKey, phase: Phase, entries: list[Entry]) -> bool:
        """Guiding cannot hand over a tensor of another shape. A replay can, so its results stand in."""
        with suppress(ReplayError):
            results, store = self._passes[1 - self._lead].replay(key, phase == "backward"), self._pair.store
            for entry in (entry for entry in entries if entry.slot in results):
                theirs = store.get(self._leader.entries[entry.slot].tensor)
                entry.tensor = store.put(results[entry.slot], entry.role)
                entry.own_error = measure(theirs, results[entry.slot], tolerance=self._pair.tolerance)
                self._replayed.add(entry.slot)
            return True
        return False

    def _is_float(self, slot: Slot) -> bool:
        return format_of(self._guided.entries[slot].tensor.dtype) is not None

    def _size_up(self, suspect: Suspect) -> list[Finding]:
        """Hold the suspect results against their noise floor, and explain those that are over it."""
        if (like_before := self._like_earlier_calls(suspect)) is not None:
            return like_before
        if self._tf32_seen and (quick := self._tf32_only(suspect)):
            return quick
        unsized = self._widen_limits(suspect)
        ledger, line = self._ledger, suspect.line
        ledger.measure(line, limit=max(suspect.limits[slot].rel for slot in suspect.differences))
        loads = {slot: self._load(suspect, slot) for slot in suspect.differences}
        bad = [slot for slot, load in loads.items() if load > 1]
        if not unsized:
            self._earlier.note_limits(suspect.key, suspect.limits)
        if not bad and (inside := self._inside_a_piece(suspect)):
            return inside
        if not bad:
            ledger.agree(line, max(loads.values()), 1.0)
            self._note_if_lopsided(suspect)
            return self._behind_the_noise(suspect) or self._other_code_in_float64(suspect)
        if unsized and all(suspect.differences[s].gap <= output_limit(suspect.dtypes[s]) for s in bad):
            error = max(suspect.differences[slot].rel for slot in bad)
            ledger.unknown(line, Gap.NOT_REPLAYED, error=error, why=unsized)
            return []
        is_chaotic = (ledger.figures((suspect.key, "forward"))[0] or 0.0) > thresholds.CHAOTIC_FORWARD
        if suspect.phase == "backward" and is_chaotic and all(suspect.limits[s].rel > 1 for s in bad):
            ledger.unknown(line, Gap.CHAOTIC_FORWARD)
            ledger.inherit(line)
            return []
        if self._earlier.has_enough_diagnoses:
            return [self._undiagnosed(suspect, bad)]
        return self._earlier.noted(self._explain(suspect, bad))

    def _note_if_lopsided(self, suspect: Suspect) -> None:
        """A high floor admits both a sound result and one that has lost many digits."""
        dtypes = {call.inner or call.dtype for call in suspect.calls}
        if (
            suspect.phase != "forward"
            or len(dtypes) > 1
            or any(map(traits.uses_tf32, suspect.calls, self._infos))
        ):
            return
        for slot in filter(self._is_float, suspect.differences.keys() & suspect.truth.keys()):
            if suspect.differences[slot].gap > output_limit(suspect.dtypes[slot]) / thresholds.CLEARLY:
                errors = [measure(suspect.truth[slot], side[slot]).rel for side in suspect.values]
                base = self._finding(suspect.calls[0], "forward", [slot], suspect.limits[slot])
                self._ledger.lopsided += causes.if_lopsided(base, errors)

    def _like_earlier_calls(self, suspect: Suspect) -> list[Finding] | None:
        """In a long loop, a call is held to the limits of its layer's first ones, if those tell."""
        if (known := self._earlier.limits(suspect.key, suspect.differences)) is None:
            return None
        least, most = known
        load = max(least[slot].load(difference) for slot, difference in suspect.differences.items())
        if load <= 1:
            self._ledger.measure(suspect.line, limit=max(limit.rel for limit in least.values()))
            self._ledger.agree(suspect.line, load, 1.0)
            return []
        bad = [slot for slot, difference in suspect.differences.items() if not most[slot].admits(difference)]
        if bad and self._earlier.finding(suspect.key.layer, suspect.phase):
            return [self._undiagnosed(replace(suspect, limits=most), bad)]
        return None

    def _undiagnosed(self, suspect: Suspect, bad: list[Slot]) -> Finding:
        """It takes its cause from an earlier call of its layer, if one was diagnosed."""
        found = self._finding(
            suspect.calls[1 - self._lead], suspect.phase, bad, suspect.limits[bad[0]], False
        )
        if (first := self._earlier.finding(found.layer, found.phase)) is None:
            return replace(found, detail=f"{causes.UNEXPLAINED}; only the first findings are diagnosed")
        detail = f"it differs like call {first.call} of this layer, which was diagnosed"
        return replace(found, reason=first.reason, format=first.format, side=first.side, detail=detail)

    def _inside_a_piece(self, suspect: Suspect) -> list[Finding]:
        """A compiled call's floor adds up many layers', so one may be at fault well below its limit."""
        if not any(map(traits.is_one_piece, suspect.calls)):
            return []
        tight = {slot: suspect.limits[slot] * piece_share(dtype) for slot, dtype in suspect.dtypes.items()}
        closer = replace(suspect, limits=tight)
        if not (doubted := [slot for slot in suspect.differences if self._load(closer, slot) > 1]):
            return []
        return [finding for finding in self._explain(closer, doubted) if finding.stage or finding.op]

    def _widen_limits(self, suspect: Suspect) -> str | None:
        """Raise the limits to what noise is seen to do. If it could not be tried, say why."""
        follower, backward, calls = self._passes[1 - self._lead], suspect.phase == "backward", suspect.calls
        try:
            floor = NoiseFloor(follower, suspect.key, backward)
            # A 16-bit kernel that is fused rounds less than one that is not, so those are never alike.
            alike = calls[0].inner == calls[1].inner
            limits = floor.limits(suspect.differences, suspect.dtypes, traits.has_an_inner_kink(calls), alike)
            suspect.truth = floor.truth
        except ReplayError:
            try:
                limits = limits_without_float64(follower, suspect.key, backward, suspect.dtypes)
            except ReplayError as error:
                return str(error)
        for slot, limit in limits.items():
            if self._is_float(slot) or limit != Limit.nominal(
                suspect.dtypes[slot]
            ):  # noise moved the integers
                suspect.limits[slot] = limit
        return None if limits.keys() == suspect.differences.keys() else "alone, it makes other results"

    def _load(self, suspect: Suspect, slot: Slot) -> float:
        """The share of its limit that a result takes up."""
        limit, difference = suspect.limits[slot], suspect.differences[slot]
        load = limit.load(difference)
        if load <= 1 or slot not in suspect.truth or not limit.admits(replace(difference, row=0.0)):
            return load
        # Rows that are all noise on both sides differ wholly from each other, but not from the truth.
        return max(limit.load(measure(suspect.truth[slot], side[slot])) for side in suspect.values)

    def _explain(self, suspect: Suspect, bad: list[Slot]) -> list[Finding]:
        calls, slot = suspect.calls, bad[0]
        base = self._finding(calls[1 - self._lead], suspect.phase, bad, suspect.limits[slot])
        if calls[0].training != calls[1].training:
            return [setup.as_mode(base, calls[1])]
        if slot in suspect.truth:
            errors = [measure(suspect.truth[slot], side[slot]) for side in suspect.values]
            base.errors, base.side = (errors[0].rel, errors[1].rel), _wrong_side(errors, suspect.limits[slot])
        if base.side == self._lead and self._leader_matches_its_float64(suspect, bad):
            reason: Reason = "backend" if self._infos[0].backend != self._infos[1].backend else "code"
            found = replace(base, reason=reason, side=None, errors=(None, None))
            return [replace(found, detail=causes.OWN_FLOAT64, confirmed=True)]
        diagnoses = self._diagnoses(suspect, bad, base.side)
        if not any(d.ops or d.spread or d.inner for d in diagnoses.values()) and (
            tie := self._tie(suspect, slot)
        ):
            return [replace(base, reason="tie", side=None, detail=tie, confirmed=True)]
        self._tf32_seen |= any(diagnosis.tf32 for diagnosis in diagnoses.values())
        if base.side == self._lead and suspect.differences[slot].nonfinite:
            self._ledger.skip(f"what follows {base.layer or 'the model'}", Gap.AFTER_NAN)
        return causes.explain(base, self._pair, self._guided, diagnoses, self._infos)

    def _leader_matches_its_float64(self, suspect: Suspect, bad: list[Slot]) -> bool:
        """The follower's float64 runs the follower's code, which need not be the leader's."""
        leader = self._passes[self._lead]
        if leader.runner is None:
            return all((check := self._leader.entries[slot].check) and not check.failed for slot in bad)
        with suppress(ReplayError):
            own, made = (
                NoiseFloor(leader, suspect.key, suspect.phase == "backward").truth,
                suspect.values[self._lead],
            )
            return all(
                slot in own and suspect.limits[slot].admits(measure(own[slot], made[slot])) for slot in bad
            )
        return False

    def _tie(self, suspect: Suspect, slot: Slot) -> str | None:
        """For a call in which no op is wrong, how both results can be right, if they can."""
        a, b = (side[slot] for side in suspect.values)
        if not suspect.differences[slot].mismatched:
            is_pooling = not self._is_float(slot) and traits.pools_by_maximum(suspect.calls[0])
            return "pooling picks other indices among equal values" if is_pooling else None
        apart, dtype = abs(a.data.size - b.data.size), suspect.dtypes[slot]
        if slot not in suspect.truth or not apart:
            return None
        # What both sides kept must be alike, and noise must change the count about as much.
        sizes = sorted(
            float(np.abs(each.values().astype(complex)).mean()) for each in (a, b) if each.data.size
        )
        allowed = Limit.nominal(dtype).rel + 4 * apart / max(a.data.size, b.data.size)
        with suppress(ReplayError):
            floor = NoiseFloor(self._passes[1 - self._lead], suspect.key, suspect.phase == "backward")
            if sizes[-1] - sizes[0] <= allowed * sizes[-1] and apart <= 8 * floor.size_change(slot, dtype):
                return rounding.THRESHOLD
        return None

    def _diagnoses(self, suspect: Suspect, bad: list[Slot], wrong_side: int | None) -> dict[int, Diagnosis]:
        """The wrong side's account of itself. If that names no op, the other side's too."""
        found: dict[int, Diagnosis] = {}
        for side in (1, 0) if wrong_side == 1 else (0, 1):
            if self._passes[side].runner is None:
                found.update((side, d) for d in suspect.calls[side].diagnoses if d.phase == suspect.phase)
            else:
                symptom = suspect.symptom(side, bad)
                if suspect.truth and not symptom.against(suspect.truth, symptom.wrong).fine:
                    symptom.right.append(suspect.truth)
                found[side] = Experimenter(self._passes[side], symptom).diagnose()
                if found[side].opaque and traits.is_one_piece(symptom.call):
                    what = f"small faults in {self._ledger.what(suspect.line) or 'the model'}"
                    self._ledger.skip(what, Gap.NOT_COMPILED_ALONE)
            if side == wrong_side and (d := found.get(side)) and (d.ops or d.tf32 or d.spread or d.inner):
                break
        return found

    def _tf32_only(self, suspect: Suspect) -> list[Finding]:
        slots = list(suspect.differences)
        for side, done in enumerate(self._passes):
            if done.runner and (diagnosis := Experimenter(done, suspect.symptom(side, slots)).tf32_only()):
                base = self._finding(
                    suspect.calls[side], suspect.phase, slots, suspect.limits[slots[0]], False
                )
                return causes.explain(
                    replace(base, side=side), self._pair, self._guided, {side: diagnosis}, self._infos
                )
        return []

    def _behind_the_noise(self, suspect: Suspect) -> list[Finding]:
        """A layer of many ops can have a floor so high that it hides one faulty op. Look at each."""
        call, slots = suspect.calls[1 - self._lead], list(suspect.differences)
        least = {slot: Limit.nominal(suspect.dtypes[slot]) for slot in slots}
        is_piece = any(map(traits.is_one_piece, suspect.calls))
        if (
            is_piece
            or (len(call.ops) < 2 and call.builtin)
            or all(
                (least[s] * thresholds.OPS_TESTED_FROM).admits_whole(suspect.differences[s]) for s in slots
            )
        ):
            return []
        diagnoses: dict[int, Diagnosis] = {}
        for side, done in enumerate(self._passes):
            with suppress(ReplayError):
                recorded = [d for d in suspect.calls[side].diagnoses if d.phase == suspect.phase]
                accounts = [done.inspect(call.key, suspect.phase == "backward")] if done.runner else recorded
                diagnoses.update((side, account) for account in accounts if account.ops)
        if len(diagnoses) != 1:
            return []
        base = replace(self._finding(call, suspect.phase, slots, least[slots[0]]), side=next(iter(diagnoses)))
        return causes.explain(base, self._pair, self._guided, diagnoses, self._infos)

    def _other_code_in_float64(self, suspect: Suspect) -> list[Finding]:
        """If rounding explains a large difference, float64's far smaller rounding must explain it too."""
        large = [
            slot for slot, d in suspect.differences.items() if d.gap > output_limit(suspect.dtypes[slot]) / 2
        ]
        if suspect.phase != "forward" or not large or not all(done.runner for done in self._passes):
            return []
        with suppress(DivergenceError):
            a, b = (
                done.replay(suspect.key, False, Variant((("dtype", "float64"),))) for done in self._passes
            )
            apart = {
                slot: measure(a[slot], b[slot])
                for slot in large
                if slot in a and slot in b and self._is_float(slot)
            }
            apart = {slot: d for slot, d in apart.items() if d.gap > suspect.differences[slot].gap / 100}
            floor = NoiseFloor(self._passes[1 - self._lead], suspect.key, False)
            limits = floor.limits(
                apart, dict.fromkeys(apart, "float64"), traits.has_an_inner_kink(suspect.calls[:1])
            )
            if bad := [
                slot
                for slot in limits
                if not limits[slot].admits_whole(apart[slot]) and a[slot].dtype == b[slot].dtype == "float64"
            ]:
                base = self._finding(suspect.calls[1 - self._lead], "forward", bad, limits[bad[0]])
                return [
                    replace(
                        base, reason="code", detail="the sides differ in float64 too, so it is not rounding"
                    )
                ]
        return []

    def _finding(
        self, call: Call, phase: Phase, slots: list[Slot], limit: Limit, detailed: bool = True
    ) -> Finding:
        slot = slots[0]
        finding = self._pair.finding(call, phase, "kernel", slot, limit=limit, slots=list(slots))
        finding.difference = self._guided.entries[slot].own_error
        finding.order = self._guided.order(self._guided.calls[call.key], phase, None, slot)
        if detailed:
            a, b = (self._pair.store.get(side.entries[slot].tensor) for side in self._pair.sides)
            finding.difference = difference = measure(a, b, ulp=True)
            finding.pattern = None if difference.mismatched else pattern(a, b, difference, limit)
        return finding


def _wrong_side(errors: list[Difference], limit: Limit) -> int | None:
    loads = [limit.load(error) for error in errors]
    worse = int(loads[1] > loads[0])
    return (
        worse
        if loads[worse] > thresholds.CLEARLY * loads[1 - worse] or loads[1 - worse] <= 1 < loads[worse]
        else None
    )
