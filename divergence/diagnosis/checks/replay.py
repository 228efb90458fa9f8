"""Turns the differences of a guided pass into findings. Each was made by one call's own code."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from divergence.diagnosis.checks import setup
from divergence.diagnosis.checks.bias_gradients import rounding_of_bias
from divergence.diagnosis.checks.earlier_calls import Precedents
from divergence.diagnosis.checks.noise_floor import NoiseFloor, Values, has_kinks, limits_without_float64
from divergence.diagnosis.explain import causes, rounding
from divergence.diagnosis.explain.experiments import Experimenter, Symptom
from divergence.diagnosis.index import is_poisoned
from divergence.diagnosis.ledger import CallPhase, Ledger, Line
from divergence.diagnosis.pair import Pair
from divergence.errors import DivergenceError, ReplayError
from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit, output_limit, piece_share
from divergence.numerics.measure import Difference, measure
from divergence.numerics.pattern import pattern
from divergence.sides.base import Pass
from divergence.spec import Variant
from divergence.terms import CallKey, Phase, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import COMPILED, Call, Diagnosis, Entry, Unchecked

_CHAOTIC = 0.1
_DOUBTFUL = 0.5


@dataclass
class Suspect:
    """The results of one call's pass that differ by more than the least limit."""

    calls: list[Call]  # as each side made it
    phase: Phase
    line: Line
    differences: dict[Slot, Difference]
    dtypes: dict[Slot, str]  # whose rounding each result may show
    values: list[Values]  # each side's
    limits: dict[Slot, Limit]
    truth: Values = field(default_factory=dict)  # in float64, if the call runs there

    @property
    def key(self) -> CallKey:
        return self.calls[0].key

    def symptom(self, side: int, slots: Collection[Slot]) -> Symptom:
        mine, other = ({slot: self.values[s][slot] for slot in slots} for s in (side, 1 - side))
        return Symptom(self.calls[side], self.phase, mine, [other], self.limits)


class GuidedJudge:
    """`pair` and `passes` hold the leader's pass and the follower's guided one, in the order of the sides."""

    def __init__(self, pair: Pair, free: Pair, passes: list[Pass], lead: int, ledger: Ledger) -> None:
        self._pair, self._free, self._passes, self._lead, self._ledger = pair, free, passes, lead, ledger
        self._leader, self._guided = pair.sides[lead], pair.sides[1 - lead]
        self._infos = [done.info for done in passes]
        self._tf32_seen = self._nonfinite_seen = False
        self._precedents = Precedents()
        self._replayed: set[Slot] = set()  # they had other shapes in the guided pass

    def run(self, excused: Collection[CallKey]) -> None:
        found: dict[CallPhase, list[Finding]] = {}
        places = [
            place for place in self._ledger.calls if all(place[0] in side.calls for side in self._pair.sides)
        ]
        # In the order of the results, so that the first inf or NaN is met before what it spoils.
        for key, phase in sorted(places, key=self._when):
            line, compared = self._ledger.calls[key, phase], self._compared((key, phase))
            has_other_shapes = any(
                e.slot in self._replayed or (e.own_error and e.own_error.mismatched)
                for e in self._given(key, phase)
            )
            if has_other_shapes and key not in excused and not self._replay_on_leaders(key, phase, compared):
                line.leave("it was given tensors of other shapes, and could not be run again on the same")
                continue
            errors = (e.own_error for e in compared if e.own_error and e.role != "index")
            line.note(max(((d.reversed() if self._lead else d).rel for d in errors), default=0.0))
            if key not in excused and line.status != "explained":
                found[key, phase] = self._examine(key, phase, compared, line)
        for key in dict.fromkeys(key for key, _ in found):
            forward, backward = found.get((key, "forward"), []), found.get((key, "backward"), [])
            self._ledger.add(causes.with_backward(forward, backward))

    def _compared(self, place: CallPhase) -> list[Entry]:
        return [entry for entry in self._guided.made.get(place, []) if entry.own_error]

    def _when(self, place: CallPhase) -> int:
        entries = sorted(self._compared(place), key=lambda e: not (e.own_error and e.own_error.nonfinite))
        return self._guided.places[entries[0].slot] if entries else 0

    def _examine(self, key: CallKey, phase: Phase, entries: list[Entry], line: Line) -> list[Finding]:
        tolerance = self._pair.tolerance
        differing = {e.slot: e.own_error for e in entries if e.own_error and not e.own_error.identical}
        asked = {s: d for s, d in differing.items() if s.role != "index" and (d.violates or not tolerance)}
        dtypes = {slot: self._pair.result_precision(key, slot) for slot in asked}
        least = {slot: Limit.nominal(dtypes[slot] if self._is_float(slot) else None) for slot in asked}
        over = {slot: difference for slot, difference in asked.items() if not least[slot].admits(difference)}
        if any(difference.nonfinite for difference in over.values()):
            if self._nonfinite_seen and is_poisoned(self._leader, self._pair.store, key, phase):
                line.explain()
                return []
            self._nonfinite_seen = True
        calls = [side.calls[key] for side in self._pair.sides]
        found: list[Finding] = []
        if over and self._has_unshared_draws(calls):
            line.leave("compiled code draws its own random numbers; compare it with no draws")
            return []
        sums = [rounding_of_bias(self._pair, slot, self._lead) for slot in over]
        if None in sums:
            values = [
                {s: self._pair.store.get(side.entries[s].tensor) for s in over} for side in self._pair.sides
            ]
            found = self._size_up(
                Suspect(calls, phase, line, over, {s: dtypes[s] for s in over}, values, least)
            )
        else:
            line.note(0.0, max(filter(None, sums), default=0.0))
            line.agree()
        if not found and tolerance and asked:
            base = self._finding(calls[0], phase, list(asked), least[next(iter(asked))])
            detail = f"the difference is rounding, but it breaks {tolerance}"
            found = [replace(base, cause="tolerance", detail=detail, confirmed=True)]
        if found:
            line.explain()  # the findings that are kept mark it as diverged
        flips = (slot for slot in differing if slot.role == "index")
        return found or [tie for slot in flips if (tie := rounding.tie(self._free, slot))][:1]

    def _has_unshared_draws(self, calls: list[Call]) -> bool:
        eager = [(side, call) for side, call in zip(self._free.sides, calls) if COMPILED not in call.ops]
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
        suspect.line.note(0.0, max(suspect.limits[slot].rel for slot in suspect.differences))
        bad = [slot for slot in suspect.differences if not self._is_rounding(suspect, slot)]
        if not unsized:
            self._precedents.note_limits(suspect.key, suspect.limits)
        if not bad and (inside := self._inside_a_piece(suspect)):
            return inside
        if not bad:
            suspect.line.agree()
            return self._behind_the_noise(suspect) or self._other_code_in_float64(suspect)
        slight = all(suspect.differences[s].gap <= output_limit(suspect.dtypes[s]) for s in bad)
        if unsized and slight:
            error = max(suspect.differences[slot].rel for slot in bad)
            suspect.line.leave(
                f"it differs by {error:.1e}, and could not be run again to size that ({unsized})"
            )
            return []
        forward_error = self._ledger.calls[suspect.key, "forward"].error or 0.0
        if (
            suspect.phase == "backward"
            and forward_error > _CHAOTIC
            and all(suspect.limits[s].rel > 1 for s in bad)
        ):
            suspect.line.leave("rounding changes its forward pass wholly, so any gradient is possible", False)
            suspect.line.explain()
            return []
        if self._precedents.has_enough_diagnoses:
            return [self._undiagnosed(suspect, bad)]
        return self._precedents.noted(self._explain(suspect, bad))

    def _like_earlier_calls(self, suspect: Suspect) -> list[Finding] | None:
        """In a long loop, a call is held to the limits of its layer's first ones, if those tell."""
        if (known := self._precedents.limits(suspect.key, suspect.differences)) is None:
            return None
        least, most = known
        if all(least[slot].admits(difference) for slot, difference in suspect.differences.items()):
            suspect.line.note(0.0, max(limit.rel for limit in least.values()))
            suspect.line.agree()
            return []
        bad = [slot for slot, difference in suspect.differences.items() if not most[slot].admits(difference)]
        if bad and self._precedents.finding(suspect.key.layer, suspect.phase):
            return [self._undiagnosed(replace(suspect, limits=most), bad)]
        return None

    def _undiagnosed(self, suspect: Suspect, bad: list[Slot]) -> Finding:
        """It takes its cause from an earlier call of its layer, if one was diagnosed."""
        found = self._finding(
            suspect.calls[1 - self._lead], suspect.phase, bad, suspect.limits[bad[0]], False
        )
        if (first := self._precedents.finding(found.layer, found.phase)) is None:
            return replace(found, detail=f"{causes.UNEXPLAINED}; only the first findings are diagnosed")
        detail = f"it differs like call {first.call} of this layer, which was diagnosed"
        return replace(found, cause=first.cause, side=first.side, setting=first.setting, detail=detail)

    def _inside_a_piece(self, suspect: Suspect) -> list[Finding]:
        """A compiled call's floor adds up many layers', so one may be at fault well below its limit."""
        if not any(COMPILED in call.ops for call in suspect.calls):
            return []
        tight = {slot: suspect.limits[slot] * piece_share(dtype) for slot, dtype in suspect.dtypes.items()}
        closer = replace(suspect, limits=tight)
        if not (doubted := [slot for slot in suspect.differences if not self._is_rounding(closer, slot)]):
            return []
        return [finding for finding in self._explain(closer, doubted) if finding.stage or finding.op]

    def _widen_limits(self, suspect: Suspect) -> str | None:
        """Raise the limits to what noise is seen to do. If it could not be tried, say why."""
        follower, backward, calls = self._passes[1 - self._lead], suspect.phase == "backward", suspect.calls
        try:
            floor = NoiseFloor(follower, suspect.key, backward)
            # A 16-bit kernel that is fused rounds less than one that is not, so those are never alike.
            alike = calls[0].inner == calls[1].inner
            limits = floor.limits(
                suspect.differences, suspect.dtypes, has_kinks(calls[0].ops + calls[1].ops), alike
            )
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

    def _is_rounding(self, suspect: Suspect, slot: Slot) -> bool:
        limit, difference = suspect.limits[slot], suspect.differences[slot]
        if limit.admits(difference):
            return True
        # Rows that are all noise on both sides differ wholly from each other, but not from the truth.
        if slot not in suspect.truth or not limit.admits(replace(difference, row=0.0)):
            return False
        return all(limit.admits(measure(suspect.truth[slot], side[slot])) for side in suspect.values)

    def _explain(self, suspect: Suspect, bad: list[Slot]) -> list[Finding]:
        calls, slot = suspect.calls, bad[0]
        base = self._finding(calls[1 - self._lead], suspect.phase, bad, suspect.limits[slot])
        if calls[0].training != calls[1].training:
            return [replace(setup.as_mode(base, calls[1]), confirmed=True)]
        if slot in suspect.truth:
            errors = [measure(suspect.truth[slot], side[slot]) for side in suspect.values]
            base.errors, base.side = (errors[0].rel, errors[1].rel), _wrong_side(errors, suspect.limits[slot])
        if base.side == self._lead and self._leader_matches_its_float64(suspect, bad):
            setting = "backend" if self._infos[0].backend != self._infos[1].backend else None
            found = replace(base, cause="code", side=None, errors=(None, None), setting=setting)
            return [replace(found, detail=causes.OWN_FLOAT64, confirmed=True)]
        diagnoses = self._diagnoses(suspect, bad, base.side)
        if not any(d.ops or d.spread or d.inner for d in diagnoses.values()) and (
            tie := self._tie(suspect, slot)
        ):
            return [replace(base, cause="tie", side=None, detail=tie, confirmed=True)]
        self._tf32_seen |= any(diagnosis.tf32 for diagnosis in diagnoses.values())
        if base.side == self._lead and suspect.differences[slot].nonfinite:
            self._ledger.gaps.append(
                Unchecked(f"what follows {base.layer or 'the model'}", "it ran on inf or NaN")
            )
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
            is_pooling = not self._is_float(slot) and any("max_pool" in op for op in suspect.calls[0].ops)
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
                if found[side].opaque and COMPILED in symptom.call.ops:
                    what = f"small faults in {suspect.line.what or 'the model'}"
                    self._ledger.gaps.append(Unchecked(what, "its parts cannot be compiled alone"))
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
        is_piece = any(COMPILED in each.ops for each in suspect.calls)
        if (
            is_piece
            or (len(call.ops) < 2 and call.builtin)
            or all((least[s] * 2).admits_whole(suspect.differences[s]) for s in slots)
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
            slot
            for slot, d in suspect.differences.items()
            if d.gap > _DOUBTFUL * output_limit(suspect.dtypes[slot])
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
            limits = floor.limits(apart, dict.fromkeys(apart, "float64"), has_kinks(suspect.calls[0].ops))
            if bad := [
                slot
                for slot in limits
                if not limits[slot].admits_whole(apart[slot]) and a[slot].dtype == b[slot].dtype == "float64"
            ]:
                base = self._finding(suspect.calls[1 - self._lead], "forward", bad, limits[bad[0]])
                return [
                    replace(
                        base, cause="code", detail="the sides differ in float64 too, so it is not rounding"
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
    return worse if loads[worse] > 4 * loads[1 - worse] or loads[1 - worse] <= 1 < loads[worse] else None
