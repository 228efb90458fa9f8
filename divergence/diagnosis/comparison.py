"""The one diagnosis: judges two sides step by step, by the strongest method that both allow."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from divergence.diagnosis.align import by_name, compiled_parts
from divergence.diagnosis.checks import one_sided, optimizer, results, setup
from divergence.diagnosis.checks.float64 import SelfCheck, note_watching, optimisation_faults
from divergence.diagnosis.checks.growth import UnguidedJudge
from divergence.diagnosis.checks.losses import ScriptLoops, computed
from divergence.diagnosis.checks.replay import GuidedJudge
from divergence.diagnosis.checks.totals import wrong_totals
from divergence.diagnosis.explain import cost, rounding
from divergence.diagnosis.explain.fix_search import add_fixes
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.diagnosis.verdict import Summary
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import control_noise
from divergence.sides.base import Judged, Pass
from divergence.terms import LAYER_PHASES, CallKey, Slot
from divergence.trace.result import Finding
from divergence.trace.schema import Recording, Store, Unchecked

_CARRIED_GAIN, _CARRIED_MOST = 1000, 0.25


def _model(pair: Pair) -> tuple[str, str]:
    return pair.model, pair.sides[1].recording.prefix


class Comparison:
    """One rank of two sides. `lead` guides the other where it can. `scripts` ran their own loops.

    With `joined`, the parameter gradients that it is given are those of all ranks together.
    """

    def __init__(
        self,
        summary: Summary,
        sides: Sequence[Judged],
        store: Store,
        progress: Callable[[str], None],
        lead: int = 0,
        scripts: bool = False,
        rank: int = 0,
        joined: bool = False,
    ) -> None:
        self._summary, self._sides, self._store, self._progress = summary, sides, store, progress
        self._lead, self._rank, self._header = lead, rank, summary.result.header
        self._infos = [side.info for side in sides]
        self._scripts, self._has_all_gradients = scripts, joined or self._header.world_size == 1
        self._loops: dict[tuple[str, str], ScriptLoops] = defaultdict(ScriptLoops)  # by model and prefix
        self._unguided: dict[tuple[str, str], UnguidedJudge] = defaultdict(lambda: UnguidedJudge(self._infos))
        self._part, self._has_trained = 0, False
        self._carried = 0.0  # how far apart the outputs of a script's earlier calls were
        self._updates_apart: float | None = None  # the distances of all a script's updates so far, added up
        self._findings = [finding for finding in summary.result.findings if finding.rank == rank]
        self._first, self._loaded = True, set[Slot]()
        self._excuse: str | None = None  # why the results may part further than a control does
        self.guided: Recording | None = None  # the latest step's guided pass, if it had one

    def aligned(self, a: Recording, b: Recording) -> Recording:
        """`a` under `b`'s names."""
        return by_name.renamed(a, self.renames(a, b))

    def renames(self, a: Recording, b: Recording) -> dict[str, str]:
        names = by_name.renames(a, b)
        if moved := [f"{old} as {new}" for old, new in names.items() if not new.endswith("(other)")]:
            self._summary.note(f"Side 1 knows {listed(moved)}; findings use side 1's names.")
        return names

    def judge_layers(
        self, step: int, part: int, passes: list[Pass], unread: Collection[CallKey] = ()
    ) -> Ledger:
        """The set-up and each layer's own code. Call it before the optimizers move the weights.

        Two traces may lack some tensors of the `unread` calls, so those are not blamed.
        """
        self._part = part
        for done, other in (passes, passes[::-1]):
            done.recording = compiled_parts.completed(done.recording, other.recording, self._store)
        free = self._pair(step, passes)
        ledger, self.guided = Ledger(free, skip_root=bool(self._header.layers)), None
        for side, done in enumerate(passes):
            if self._first and done.runner:
                note_watching(done, f"side {side}")
        self._loaded = self._loaded_state(free, passes)
        drifted = not all(
            same(a.tensor, b.tensor) or b.slot in self._loaded for a, b in free.matched("state")
        )
        drifted &= bool(step or part)
        if drifted and self._first and self._scripts:
            reason = "the weights already differ; record from step 0"
            ledger.gaps.append(Unchecked(f"the steps before {step}", reason, essential=True))
        leader, follower = passes[self._lead], passes[1 - self._lead]
        same_weights = not drifted or leader.runner is not None  # a running leader hands its weights over
        if follower.runner and leader.can_lead and same_weights:
            if free.first_difference or free.structure.extra or one_sided.has_tensors(free):
                self._guide(free, passes, ledger)
        else:
            self._without_guide(free, passes, ledger, drifted, unread)
        ledger.add(optimisation_faults([done.recording for done in passes]))
        # A call that is wrong going forward accounts for its own backward pass.
        blamed = {(finding.layer, finding.call) for finding in ledger.findings if finding.phase != "backward"}
        ledger.findings = [
            f
            for f in ledger.findings
            if not (f.cause == "code" and f.phase == "backward" and (f.layer, f.call) in blamed)
        ]
        return ledger

    def _loaded_state(self, pair: Pair, passes: list[Pass]) -> set[Slot]:
        """The state that must be equal. Weights that part in a training are an effect, never a cause."""
        if self._scripts:
            any_training = self._has_trained or (
                self._first and pair.step > 0 and passes[1].recording.backward
            )
            return self._loops[_model(pair)].loaded_state(pair, any_training)
        if not self._first or pair.step or all(done.runner for done in passes):  # those start from one copy
            return set()
        return {entry.slot for done in passes for entry in done.recording.role("state")}

    def _pair(self, step: int, passes: list[Pass]) -> Pair:
        return Pair(
            passes[0].recording, passes[1].recording, self._store, step, self._summary.tolerance, self._part
        )

    def _set_up(
        self, free: Pair, structure: by_name.Structure, passes: list[Pass], ledger: Ledger
    ) -> set[CallKey]:
        """Enter the differences in set-up. Gives the calls that they account for."""
        # A script may feed a model what an earlier call gave.
        carried = (
            math.inf
            if self._findings and self._scripts
            else min(_CARRIED_GAIN * self._carried, _CARRIED_MOST)
        )
        found = setup.check(free, structure, self._infos, self._loaded, not self._scripts, carried)
        ledger.add(found.findings)
        ledger.notes += found.notes
        known = {
            (CallKey(f.layer, f.call), f.phase)
            for f in self._findings
            if f.cause != "precision" and f.model == free.model + free.sides[1].recording.prefix
        }
        for place in known | {(key, phase) for key in found.excused for phase in LAYER_PHASES}:
            if (line := ledger.calls.get(place)) and line.status == "unknown":
                line.leave("the sides take different paths through it", essential=False)
                line.explain()
        return found.excused

    def _guide(self, free: Pair, passes: list[Pass], ledger: Ledger) -> None:
        """Run the follower again on the leader's values, so that each difference is one call's own."""
        lead, leader, follower = self._lead, passes[self._lead], passes[1 - self._lead]
        assert follower.runner is not None
        self._progress("Running each layer on the same inputs")
        casts = setup.casts(self._infos)
        through = casts[lead] if casts[lead] != casts[1 - lead] and coarsest(casts) == casts[lead] else None
        number, self.guided = follower.runner.follow(free.step, leader.recording, free.tolerance, through)
        guided = [leader, replace(follower, recording=self.guided, number=number)][:: -1 if lead else 1]
        pair = self._pair(free.step, guided)
        guided = [replace(done, absorbed=frozenset(pair.structure.absorbed)) for done in guided]
        # Which calls are made can depend on the values, so that is judged on the leader's.
        excused = self._set_up(free, pair.structure, passes, ledger)
        same_set_up = not ledger.findings
        self._progress("Checking suspects against float64")
        GuidedJudge(pair, free, guided, lead, ledger).run(excused)
        if same_set_up:
            own_loss = self._header.training is not None or not leader.recording.role("upstream")
            ledger.add(wrong_totals(pair, lead, own_loss))
        cost.add(ledger.findings, free, pair, guided, lead, self._progress)

    def _without_guide(
        self, free: Pair, passes: list[Pass], ledger: Ledger, drifted: bool, unread: Collection[CallKey]
    ) -> None:
        """Go by each side's own float64 checks, and by how the error grows from layer to layer."""
        if any(call.checked for done in passes for call in done.recording.calls):
            for side, done in zip(self._sides, passes):
                if done.runner:
                    self._progress("Checking each layer against float64")
                    SelfCheck(done, self._store).run(skip_root=bool(self._header.layers))
                    side.add_control(free.step, done, everywhere=True)
        excused = self._set_up(free, free.structure, passes, ledger) | set(unread)
        self._unguided[_model(free)].run(free, ledger, excused, drifted, after_finding=bool(self._findings))
        if self._scripts and not ledger.findings and not self._findings:
            ledger.add(self._outside_the_layers(free, drifted))

    def _outside_the_layers(self, free: Pair, drifted: bool) -> list[Finding]:
        """What two scripts' own code does differently, where all their layers agree."""
        loops, found = self._loops[_model(free)], []
        if not optimizer.other_loop_settings(free):
            found = loops.losses(free, drifted) or computed(free, self._carried)
        if self._has_all_gradients:  # otherwise other ranks move the weights too
            found += loops.moves(free)
        if self._updates_apart is not None and not found:
            found = loops.untrained(free, self._updates_apart)
        return found

    def close_step(self, step: int, passes: list[Pass], ledger: Ledger) -> list[Finding]:
        """Judge the optimizer and the results, and enter the step in the summary. Gives its new findings."""
        pair = self._pair(step, passes)
        ledger.open_results(pair)
        ledger.add(optimizer.updates(pair))
        validates = self._scripts and not any(done.recording.backward for done in passes)
        results.nothing_tested(pair, ledger)
        if not (validates and self._header.backward):
            results.missing_backward(pair, ledger, self._header.backward)
        findings = self._findings + ledger.findings
        # The control imitates TF32. Any other finding accounts for the results, whatever they are.
        imitated = "tf32" if any(info.has_tf32 for info in self._infos) else None
        if ledger.is_explained or any(not imitated or f.setting != imitated for f in findings):
            ledger.explain_results()
        elif pair.tolerance:
            rounding.hold_to_tolerance(pair, ledger)
        else:
            self._guard(pair, passes, ledger)
            if (
                not findings
                and step == 0
                and not self._has_trained
                and (found := rounding.unexplained(pair, ledger))
            ):
                ledger.add(found)
                ledger.explain_results()
        if self.guided and not self._header.training:  # there, the optimizer has moved the weights by now
            add_fixes(ledger.findings, pair, passes, self._progress)
        self._first = False
        self._has_trained |= self._scripts and any(
            p.recording.backward or p.recording.optimizer for p in passes
        )
        if updates := [d.distance for _, b in pair.matched("update") if (d := pair.difference(b.slot))]:
            self._updates_apart = (self._updates_apart or 0.0) + math.hypot(*updates)
        self._carried = max(self._carried, pair.pooled("output")) if self._scripts else 0.0
        self._findings += [
            replace(f, model=pair.model + pair.sides[1].recording.prefix) for f in ledger.findings
        ]
        return self._summary.add(pair, ledger, self._rank)

    def _guard(self, pair: Pair, passes: list[Pass], ledger: Ledger) -> None:
        def run_control(side: int) -> None:
            self._progress("Running the rounding control")
            self._sides[side].add_control(pair.step, passes[side], everywhere=False)

        is_later = bool(pair.step or pair.part) and (self._scripts or self._header.training is not None)
        trains = (is_later and pair.step) or pair.sides[1].recording.role("update")
        if rounding.flipped_by_rounding(pair):
            self._excuse = "an index flipped between nearly equal values"
        elif trains and any(a.tensor.dtype != b.tensor.dtype for a, b in pair.matched("state")):
            self._excuse = "weights in a narrower dtype lose small updates"
        elif is_later and not any(e.control for side in pair.sides for e in side.recording.role("state")):
            self._excuse = self._excuse or "no control trained beside them"
        excuse = self._excuse
        given = (pair.difference(b.slot) for _, b in pair.matched("batch", "output_grad") if b.layer == "")
        if self._scripts and any(d and d.gap > control_noise(pair.coarsest_precision) for d in given):
            excuse = excuse or "the script's own code made its inputs and the gradients of its outputs"
        controls = [
            partial(run_control, side) for side in (self._lead, 1 - self._lead) if passes[side].runner
        ]
        results.settle_results(pair, ledger, controls, excuse)
