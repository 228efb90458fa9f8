"""The one diagnosis. The results say whether two sides agree, and the layers say where and why not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from divergence.diagnosis.align import by_name, compiled_parts, last_position, loss_scale
from divergence.diagnosis.checks import coverage, loss_ops, one_sided, optimizer, results, setup
from divergence.diagnosis.checks.float64 import Float64Check, optimisation_faults
from divergence.diagnosis.checks.growth import GrowthCheck
from divergence.diagnosis.checks.other_form.check import OtherFormCheck
from divergence.diagnosis.checks.other_form.findings import where_gradients_part
from divergence.diagnosis.checks.replay import ReplayCheck
from divergence.diagnosis.checks.results import ResultCheck
from divergence.diagnosis.checks.scripts import ScriptCheck
from divergence.diagnosis.checks.tolerance import hold_to_tolerance
from divergence.diagnosis.checks.totals import wrong_totals
from divergence.diagnosis.explain import cost, rounding
from divergence.diagnosis.explain.fix_search import add_fixes
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.numerics.formats import coarsest
from divergence.sides.base import Judged, Pass
from divergence.sides.live import fill_in
from divergence.terms import LAYER_PHASES, CallKey, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Recording, Store


@dataclass
class Step:
    """One step of both sides, or one call of a script's step, under the same names."""

    number: int
    part: int
    passes: list[Pass]
    ledger: Ledger = field(default_factory=Ledger)
    unread: Collection[CallKey] = ()  # the traces lack some tensors of these calls, so they are not blamed
    only: Collection[CallKey] | None = None  # the calls that can be compared, if not all
    guided: Recording | None = None  # the guided pass, once there is one
    can_guide: bool = True  # not once a recording has been cut to the other's shapes
    is_paired_by_value: bool = False  # names do not pair its tensors, so nothing can be tried by name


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
        self._lead, self._rank, self._joined, self._header = lead, rank, joined, summary.result.header
        self._infos = [side.info for side in sides]
        self._scripts = ScriptCheck(joined or self._header.world_size == 1) if scripts else None
        self._growth: dict[tuple[str, str], GrowthCheck] = defaultdict(lambda: GrowthCheck(self._infos))
        self._results = ResultCheck()
        self._blamed: set[tuple[tuple[str, str], CallKey, str]] = set()  # by model: calls, and their passes
        self._is_first = True
        self._forms = OtherFormCheck(sides, lead, progress)

    def aligned(self, a: Recording, b: Recording) -> Recording:
        """`a` under `b`'s names."""
        return by_name.renamed(a, self.renames(a, b))

    def renames(self, a: Recording, b: Recording) -> dict[str, str]:
        names = by_name.renames(a, b)
        if moved := [f"{old} as {new}" for old, new in names.items() if not new.endswith("(other)")]:
            self._summary.note(f"Side 1 knows {listed(moved)}; findings use side 1's names.")
        return names

    @property
    def _earlier_findings(self) -> list[Finding]:
        """Ranks that are joined share their gradients, so a fault on one reaches them all."""
        return [found for found in self._summary.findings if self._joined or found.rank == self._rank]

    def _has_a_fault(self, ledger: Ledger) -> bool:
        """Whether a finding so far accounts for any difference. TF32 does not: it is coarser rounding."""
        imitated = "tf32" if any(info.has_tf32 for info in self._infos) else None
        return any(found.reason != imitated for found in self._earlier_findings + ledger.findings)

    def _pair(self, step: Step, passes: list[Pass] | None = None) -> Pair:
        a, b = (done.recording for done in passes or step.passes)
        return Pair(a, b, self._store, step.number, self._summary.tolerance, step.part)

    # The layers

    def judge_layers(self, step: Step) -> None:
        """The set-up and each layer's own code. Call it before the optimizers move the weights."""
        passes, ledger = step.passes, step.ledger
        if any(done.is_light for done in passes) and not _have_one_form(passes, self._forms.versions):
            self._fill_in(step)
        self._align(step)
        free = self._pair(step)
        ledger.open_calls(free, bool(self._header.layers), step.only)
        loaded = self._loaded_state(free, passes)
        has_other_state = any(
            not same(a.tensor, b.tensor) and b.slot not in loaded for a, b in free.matched("state")
        )
        drifted = has_other_state and bool(step.number or step.part)
        if drifted and self._is_first and self._scripts:
            ledger.skip(f"the steps before {step.number}", Gap.WEIGHTS_ALREADY_DIFFER)
        self._judge_by_name(step, free, loaded, drifted)
        if self._has_a_fault(ledger) or any(ledger.status(line) == "unknown" for line in ledger.calls):
            self._fill_in(step)
        if step.only is None and not step.unread:
            self._judge_by_value(step, free, drifted)
            ledger = step.ledger
        ledger.add(optimisation_faults([done.recording for done in passes]))
        ledger.add(loss_ops.of_both_sides(free))
        if self._scripts and not self._has_a_fault(ledger):
            has_outputs = free.shared[0].key not in step.unread
            in_tf32 = bool(ledger.findings or self._earlier_findings)
            # A layer that was not judged by name may have changed the gradient of an output that it uses.
            ledger.add(self._scripts.run(free, drifted or step.is_paired_by_value, has_outputs, in_tf32))

    def _fill_in(self, step: Step) -> None:
        """A healthy step is judged by the figures of a light pass. Anything else needs its tensors."""
        for done in step.passes:
            fill_in(done, step.number)

    def _align(self, step: Step) -> None:
        a, b = step.passes
        for done, other in ((a, b), (b, a)):
            done.recording = compiled_parts.completed(done.recording, other.recording, self._store)
            if self._forms.versions:
                cut = last_position.cut_like(done.recording, other.recording, self._store)
                done.recording, step.can_guide = cut, step.can_guide and cut is done.recording
        if self._scripts and not self._joined:
            a.recording, b.recording = loss_scale.on_one_scale(a.recording, b.recording, self._store)

    def _judge_by_name(self, step: Step, free: Pair, loaded: set[Slot], drifted: bool) -> None:
        leader, follower = step.passes[self._lead], step.passes[1 - self._lead]
        same_weights = not drifted or leader.runner is not None  # a running leader hands its weights over
        if follower.runner and leader.can_lead and same_weights and step.can_guide:
            if not (free.first_difference or free.structure.extra or one_sided.has_tensors(free)):
                return
            try:
                return self._guide(step, free, loaded)
            except DivergenceError:  # one form's layer may not take what the other's was given
                if step.guided or not self._forms.has_two_forms(free):
                    raise
        self._without_guide(step, free, loaded, drifted)

    def _judge_by_value(self, step: Step, free: Pair, drifted: bool) -> None:
        passes = step.passes if step.can_guide else [replace(done, runner=None) for done in step.passes]
        has_same_values = not (drifted or self._has_a_fault(Ledger()))
        if ledger := self._forms.run(free, passes, step.ledger, has_same_values):
            step.ledger, step.is_paired_by_value = ledger, True

    def _loaded_state(self, pair: Pair, passes: list[Pass]) -> set[Slot]:
        """The state that must be equal. Weights that part in a training are an effect, never a cause."""
        if self._scripts:
            return self._scripts.loaded_state(pair, self._is_first)
        if (
            not self._is_first or pair.step or all(done.runner for done in passes)
        ):  # those start from one copy
            return set()
        return {entry.slot for done in passes for entry in done.recording.role("state")}

    def _set_up(
        self, ledger: Ledger, free: Pair, structure: by_name.Structure, loaded: set[Slot]
    ) -> set[CallKey]:
        """Enter the differences in set-up. Gives the calls that they account for."""
        input_limit = 0.0
        if self._scripts:
            input_limit = math.inf if self._has_a_fault(ledger) else self._scripts.input_limit
        found = setup.check(free, structure, self._infos, loaded, not self._scripts, input_limit)
        if self._scripts and not self._has_a_fault(ledger):
            self._scripts.place_other_inputs(found.findings)
        ledger.add(found.findings)
        ledger.note(*found.notes)
        for line in ledger.calls:
            is_known = line[0] in found.excused or (free.called, *line) in self._blamed
            if is_known and ledger.status(line) == "unknown":
                ledger.unknown(line, Gap.OTHER_PATH)
                ledger.inherit(line)
        return found.excused

    def _guide(self, step: Step, free: Pair, loaded: set[Slot]) -> None:
        """Run the follower again on the leader's values, so that each difference is one call's own."""
        lead, ledger = self._lead, step.ledger
        leader, follower = step.passes[lead], step.passes[1 - lead]
        assert follower.runner is not None
        self._progress("Running each layer on the same inputs")
        casts = setup.casts(self._infos)
        through = casts[lead] if casts[lead] != casts[1 - lead] and coarsest(casts) == casts[lead] else None
        number, step.guided = follower.runner.follow(free.step, leader.recording, free.tolerance, through)
        guided = list(step.passes)
        guided[1 - lead] = replace(follower, recording=step.guided, number=number)
        pair = self._pair(step, guided)
        guided = [replace(done, absorbed=frozenset(pair.structure.absorbed)) for done in guided]
        # Which calls are made can depend on the values, so that is judged on the leader's.
        excused = self._set_up(ledger, free, pair.structure, loaded)
        same_set_up = not ledger.findings
        self._progress("Checking suspects against float64")
        ReplayCheck(pair, free, guided, lead, ledger).run(excused)
        if same_set_up:
            own_loss = self._header.training is not None or not leader.recording.role("upstream")
            ledger.add(wrong_totals(pair, lead, own_loss))
        cost.add(ledger.findings, free, pair, guided, lead, self._progress)

    def _without_guide(self, step: Step, free: Pair, loaded: set[Slot], drifted: bool) -> None:
        """Go by each side's own float64 checks, and by how the error grows from layer to layer."""
        ledger = step.ledger
        self._fill_in(step)
        if any(call.checked for done in step.passes for call in done.recording.calls):
            for side, done in zip(self._sides, step.passes):
                if done.runner:
                    self._progress("Checking each layer against float64")
                    Float64Check(done, self._store).run(skip_root=bool(self._header.layers))
                    side.add_control(free.step, done, everywhere=True)
        excused = self._set_up(ledger, free, free.structure, loaded) | set(step.unread)
        self._growth[free.called].run(free, ledger, excused, drifted, bool(self._earlier_findings))

    # The results

    def judge_results(self, step: Step) -> list[Finding]:
        """Judge the optimizer and the results, and enter the step in the summary. Gives its new findings."""
        pair, ledger = self._pair(step), step.ledger
        ledger.add(optimizer.updates(pair))
        coverage.require_numbers(pair, ledger, may_lack_outputs=bool(step.unread))
        validates = self._scripts and not any(done.recording.backward for done in step.passes)
        if self._header.backward and not (validates or (step.part and not self._scripts)):
            coverage.require_backward(pair, ledger)
        self._settle_results(step, pair)
        # In a training, the optimizer has moved the weights by now.
        if step.guided and not (self._header.training or step.is_paired_by_value):
            add_fixes(ledger.findings, pair, step.passes, self._progress)
        self._is_first = False
        if self._scripts:
            self._scripts.end_call(pair)
        faults = (f for f in ledger.findings if f.cause != "precision" and f.phase in LAYER_PHASES)
        self._blamed |= {(pair.called, CallKey(f.layer, f.call), f.phase) for f in faults}
        return self._summary.add(pair, ledger, self._rank)

    def _settle_results(self, step: Step, pair: Pair) -> None:
        def run_control(side: int) -> None:
            self._progress("Running the rounding control")
            self._sides[side].add_control(pair.step, step.passes[side], everywhere=False)

        ledger, unsettled = step.ledger, results.open_lines(pair, step.ledger)
        findings = self._earlier_findings + ledger.findings
        if pair.tolerance and not self._has_a_fault(ledger):
            unsettled = hold_to_tolerance(pair, ledger, unsettled)
        if not self._has_a_fault(ledger):
            is_first_answer = not (
                findings or pair.step or pair.tolerance or (self._scripts and self._scripts.has_trained)
            )
            controls = [
                partial(run_control, side)
                for side in (self._lead, 1 - self._lead)
                if step.passes[side].runner
            ]
            self._results.run(pair, ledger, unsettled, controls, outputs_may_drift=not is_first_answer)
            if any(ledger.status(slot) != "agreed" for slot in unsettled):
                self._fill_in(step)
            casts, found = setup.casts(self._infos), None
            if step.is_paired_by_value:
                found = where_gradients_part(pair, ledger)
            elif is_first_answer:
                found = rounding.of_the_outputs(pair, ledger, bool(step.guided), casts[0] != casts[1])
            if found is None:
                return
            ledger.add([found])
        for slot in unsettled:
            ledger.inherit(slot)


def _have_one_form(passes: list[Pass], other_versions: list[str]) -> bool:
    """Whether they make the same calls, in the same order, and have tensors in the same places."""
    a, b = (done.recording for done in passes)
    calls = [[(call.key, traits.is_one_piece(call)) for call in each.calls] for each in (a, b)]
    places = [{e.slot for e in each.role("input", "output", "grad", "draw")} for each in (a, b)]
    return not other_versions and calls[0] == calls[1] and places[0] == places[1] and a.padding == b.padding
