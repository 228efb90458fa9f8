"""The `Runner` of a `Program`. sides/base.py says what each method is for."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from divergence.errors import DivergenceError, ReplayError
from divergence.numerics import seeded
from divergence.numerics.formats import Array, format_of
from divergence.sides.added_losses import records_added_losses
from divergence.sides.base import Numbered, Prompting, Trial
from divergence.sides.layers import select
from divergence.sides.matching import Matcher, Pairing
from divergence.sides.sinks import Follower, Guide, Measurer, Passing, Recorder, Repairer, Sink, recorder
from divergence.sides.state import check_update, fingerprint
from divergence.sides.taped.noise import Control
from divergence.sides.taped.program import Batch, Optimizer, Program, Run, Values
from divergence.sides.taped.stage import TapedPass, in_dtype
from divergence.sides.taped.tape import Tape
from divergence.spec import Job, SideSpec, Switches, Tolerance, Variant
from divergence.terms import ADDED_LOSS, CallKey, Slot
from divergence.trace.generation import Generation
from divergence.trace.schema import (
    Call,
    Diagnosis,
    Entry,
    Graph,
    Inner,
    Recording,
    SideInfo,
    Store,
    is_result,
    state_name,
)


class TapedRunner:
    def __init__(self, program: Program, side: SideSpec, job: Job, store: Store) -> None:
        program.require(side)
        self._program, self._side, self._job, self._store = program, side, job, store
        self._layers = select(dict.fromkeys(program.layers), job.layers, job.depth).keys()
        self._train, self._trained = bool(job.train), set(program.trainable)
        self._with_added_losses = True
        self._loaded = program.weights
        self._kept: dict[int, TapedPass] = {}  # this step's passes, by number
        self._count = 0
        self.reset()

    # What the side starts from

    def info(self) -> SideInfo:
        return self._program.describe(self._side)

    def about(self) -> tuple[str, str, list[str]]:
        _ = self._batches  # reading them adds to the description
        return self._program.name, self._program.batch_description, self._program.notes

    @cached_property
    def _batches(self) -> list[Batch]:
        return self._program.batches(self._job.training)

    def batch(self, step: int) -> Recording:
        return Recording(entries=self._saved(self._batches[step % len(self._batches)]))

    def _saved(self, values: Values) -> list[Entry]:
        return [Entry(*slot, self._store.put(array, slot.role)) for slot, array in values.items()]

    def generate(self, prompt: Recording, asked: Prompting) -> Generation:
        raise DivergenceError("--generate is for PyTorch models. Drop it.")

    def generated_batch(self, step: int) -> Recording:
        raise NotImplementedError("nothing was generated")

    def weights(self, names: Collection[str] | None = None, as_loaded: bool = False) -> list[Entry]:
        held = self._loaded if as_loaded else self._weights
        return self._saved(
            {s: a for s, a in held.items() if names is None or state_name(s.layer, s.path) in names}
        )

    def fingerprints(self) -> list[Entry]:
        return [Entry(*slot, fingerprint(array)) for slot, array in self._weights.items()]

    def _with_values(self, own: Values, weights: list[Entry]) -> Values:
        fitting = (
            e for e in weights if e.slot in own and e.tensor.ref and e.tensor.shape == own[e.slot].shape
        )
        return {**own, **{e.slot: self._store.get(e.tensor).cast(own[e.slot].dtype) for e in fitting}}

    def adopt(self, weights: list[Entry]) -> None:
        self._loaded = self._with_values(self._loaded, weights)
        self.reset()

    def imitate(self, recording: Recording, freeze: bool) -> None:
        self._train = recording.calls[0].training
        self._with_added_losses = records_added_losses(recording)
        if freeze:
            self._trained &= {entry.slot.with_role("state") for entry in recording.role("param_grad")}

    def reset(self) -> None:
        self._weights, self._kept = in_dtype(self._loaded, self._side.get("dtype")), {}
        vars(self).pop("_optimizer", None)

    def overflowed(self) -> list[tuple[str, str]]:
        return [
            (slot.layer, slot.path)
            for slot, array in self._weights.items()
            if array.dtype == "float16"
            and np.isinf(array.data).sum() > np.isinf(self._loaded[slot].values()).sum()
        ]

    def switches(self, call: Call) -> Switches:
        return self._program.switches(self._side, call)

    def steadying_switches(self) -> Switches:
        return self._program.steadying_switches(self._side)

    # Whole passes

    def _plan(self, step: int, source: Recording, batch: Batch | None = None) -> Run:
        """The pass on a source's batch and upstream gradients."""
        guide = Guide(source, self._store)
        if batch is None:
            batch = {
                e.slot: self._store.get(e.tensor) for e in source.role("batch", "target") if e.tensor.ref
            }
        first = [slot.path for slot in batch if slot.role == "batch"][:1]
        return Run(
            self._side,
            self._layers,
            self._weights,
            self._trained,
            batch,
            step,
            self._train,
            self._job.share_draws,
            self._job.backward,
            source.inputs_with_gradients if source.calls else first,
            None if self._job.training else partial(_upstream, guide),
            self._job.training,
            with_added_losses=self._with_added_losses,
        )

    def _taped(self, run: Run, sink: Sink, values: Recording | None) -> Numbered:
        """Run a pass and number it. Its calls are replayed on `values`, by default its own."""
        tape = Tape(sink)
        ran = self._program.run(tape, run)
        guide = Guide(values or tape.recording, self._store)
        guide.complete(tape.recording)
        self._kept[self._count] = TapedPass(self._program, run, ran, tape, guide)
        self._count += 1
        return self._count - 1, tape.recording

    def size(self, source: Recording, measure: bool) -> int:
        weights = sum(array.data.nbytes for array in self._weights.values())
        if not measure:
            batch = (entry.tensor for entry in source.role("batch"))
            return 4 * weights + sum(
                t.size * (10_000 if format_of(t.dtype) else weights // 25) for t in batch
            )
        tape = Tape(Recorder(None, Guide(source, self._store)))
        self._program.run(tape, replace(self._plan(0, source), backward=False))
        activations = sum(4 * entry.tensor.size for entry in tape.recording.entries if entry.alias_of is None)
        return 2 * activations + weights if self._job.backward else activations

    def record(self, step: int, source: Recording, leader: Recording | None = None) -> Numbered:
        self._kept.clear()
        number, recording = self._taped(
            self._plan(step, source), recorder(self._store, Guide(source, self._store), leader), None
        )
        recording.entries += [
            replace(e, owner=-1, alias_of=None, control=None) for e in source.role("batch", "target")
        ]
        return number, recording

    def observe(self, step: int, batch: Batch) -> tuple[Recording, Values]:
        """Record a script's call as pass 0, and give its results. A backward pass starts from its loss."""
        nothing = Recording()
        sink = _Results([], Recorder(self._store, Guide(nothing, self._store)))
        run = replace(self._plan(step, nothing, batch), upstream=None, inputs_with_gradients=())
        recording = self._taped(run, sink, None)[1]
        recording.entries += self._saved(batch)
        return recording, {slot: array for slot, array in sink.results.items() if slot.role == "output"}

    def _plan_like(self, step: int, free: Recording) -> Run:
        run = replace(self._plan(step, free), backward=free.backward)
        return replace(run, upstream=None) if free.ends_in_loss else run

    def control(self, step: int, free: Recording, dtype: str | None, everywhere: bool) -> Numbered:
        sink = Control(Guide(free, self._store), everywhere, dtype, step)
        weights = {slot: sink.jitter(array) for slot, array in self._weights.items()}
        if self._job.training:
            self._kept.clear()
            self._weights = weights
        try:
            return self._taped(replace(self._plan_like(step, free), weights=weights), sink, free)
        except DivergenceError as error:
            raise ReplayError(str(error).splitlines()[0]) from None

    def follow(
        self, step: int, leader: Recording, tolerance: Tolerance | None, through: str | None
    ) -> Numbered:
        rounded = in_dtype(self._weights, through)
        weights = {slot: rounded[slot].cast(array.dtype) for slot, array in self._weights.items()}
        run = replace(
            self._plan(step, leader),
            weights=self._with_values(weights, leader.role("state")),
            backward=self._job.backward and leader.backward,
        )
        return self._taped(run, Follower(Guide(leader, self._store), tolerance), leader)

    def match(self, source: Recording, pairing: Pairing) -> Recording:
        tape = Tape(Matcher(Guide(source, self._store), pairing))
        self._program.run(tape, replace(self._plan(0, source), backward=False))
        return tape.recording

    def optimisation_fault(self, number: int) -> Inner | None:
        stage = self._kept[number]
        return self._program.optimisation_fault(stage.run, stage.guide)

    def _whole(self, run: Run, recorded: Recording) -> Values:
        """The results of the model as one piece, with the draws of a recorded pass."""
        sink = _Results([self._store.get(entry.tensor) for entry in recorded.role("draw")])
        self._program.run(Tape(sink), replace(run, layers=[""], as_shipped=True))
        return sink.results

    def unwatched(self, number: int, backward: bool) -> Values:
        stage = self._kept[number]
        found = self._whole(replace(stage.run, backward=backward), stage.guide.recording)
        return {slot: array for slot, array in found.items() if slot.role in ("output", "param_grad")}

    def seconds(self, source: Recording) -> float:
        run, start = self._plan(0, source), time.perf_counter()
        self._program.run(Tape(_Results([])), replace(run, layers=[""]))
        return time.perf_counter() - start

    def lacking_determinism(self, source: Recording) -> list[str]:
        return []  # such an op raises under deterministic=on, which `repeat` reports

    def repair(self, number: int, slots: Collection[Slot], backward: bool) -> list[Entry]:
        stage = self._kept[number]
        sink = Repairer(stage.guide, stage.tape.recording, slots)
        self._program.run(Tape(sink), replace(stage.run, weights=self._weights, backward=backward))
        return sink.results

    def try_lines(self, number: int, lines: list[str], right: Recording, backward: bool) -> Trial:
        tape = Tape(Measurer(Guide(right, self._store), everywhere=True))
        try:
            self._program.run(tape, replace(self._kept[number].run, lines=lines, backward=backward))
        except DivergenceError:
            return Trial(Recording(), tape.failed or "")
        return Trial(tape.recording, None)

    # Single calls

    def replay(self, number: int, key: CallKey, variant: Variant, backward: bool) -> Values:
        return self._kept[number].replay(key, variant, backward)

    def inspect(self, number: int, key: CallKey, variant: Variant, backward: bool, rerun: bool) -> Diagnosis:
        return Diagnosis("backward" if backward else "forward", opaque=True)

    def uncompiled(self, number: int) -> Numbered:
        raise ReplayError("none of its layers is a compiled piece")

    def graph(self, number: int, key: CallKey, variant: Variant) -> Graph | None:
        return None

    # Training

    @cached_property
    def _optimizer(self) -> Optimizer:
        assert self._job.training is not None
        return self._program.optimizer(self._side, self._job.training)

    def update(self, number: int, check: bool) -> tuple[dict[str, str], list[Entry]]:
        ran = self._kept[number].ran
        old = {**self._weights, **ran.written}
        new, expected = self._optimizer.step(
            {slot: old[slot] for slot in ran.gradients}, ran.gradients, check
        )
        self._weights, options, entries = {**old, **new}, self._optimizer.options(), []
        roundings = 1 + (options.get("weight_decay", "None") != "None")
        for slot, weight in new.items():
            update = weight.wide() - old[slot].wide()
            entries.append(Entry(*slot.with_role("update"), self._store.put(Array.of(update), "update")))
            if slot in expected:
                wanted = expected[slot].wide() - old[slot].wide()
                entries[-1].check = check_update(old[slot], update, wanted, roundings)
        return options, entries


class _Results:
    """A sink that keeps a pass's results, and hands it some draws in their order."""

    def __init__(self, draws: list[Array], storing: Recorder | None = None) -> None:
        self._draws, self._recorder = iter(draws), storing
        self.results: Values = {}

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if self._recorder:
            self._recorder.take(entry, tensor, recording)
        if is_result(entry.slot) and not entry.slot.is_effect:
            self.results[entry.slot] = tensor.host()
        return next(self._draws, None) if entry.role == "draw" else None


def _upstream(source: Guide, path: str, shape: tuple[int, ...]) -> Array | None:
    """The gradient that enters an output: the source's, none if it gave that output none, or a seeded one."""
    given = {e.path for e in source.recording.role("upstream", "output_grad") if e.layer == ""}
    is_unrecorded = path.startswith(ADDED_LOSS) and not records_added_losses(source.recording)
    if is_unrecorded and source.recording.ends_in_loss:  # a term of a script's loss
        return Array.of(np.ones(shape))
    if given and path not in given:
        return None
    stored = source.values(Slot("", 0, "upstream", path)) or source.values(Slot("", 0, "output_grad", path))
    return stored if stored and stored.shape == shape else Array.of(seeded.upstream(path, shape, False))
