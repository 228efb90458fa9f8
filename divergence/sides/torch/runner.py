"""The `Runner` of a torch model. sides/base.py says what each method is for."""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import Array, coarsest, format_of, storage_of
from divergence.sides.base import Numbered, Prompting, Trial
from divergence.sides.matching import Matcher, Pairing
from divergence.sides.sinks import Follower, Guide, Measurer, Recorder, Repairer, recorder
from divergence.sides.torch import (
    batches,
    environment,
    pieces,
    resting,
    settings,
    switches,
    tensors,
    trees,
    updates,
)
from divergence.sides.torch.language import library
from divergence.sides.torch.ops import tensors_in
from divergence.sides.torch.passes import Outcome, Passes
from divergence.sides.torch.placing import Placer
from divergence.sides.torch.replay.replay import PassWithModel, Replay
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.replay.single_calls import SingleCalls
from divergence.sides.torch.subject import Placement, Subject, convert, fingerprints, with_values
from divergence.sides.torch.training import make_optimizer
from divergence.spec import Job, SideSpec, Switches, Tolerance, Variant
from divergence.terms import CallKey, Slot
from divergence.trace.generation import Generation
from divergence.trace.schema import (
    COLLECTIVE,
    COMPILED,
    Call,
    Entry,
    Inner,
    Recording,
    SideInfo,
    Store,
    state_name,
)


class TorchRunner(SingleCalls):
    def __init__(self, subject: Subject, side: SideSpec, job: Job, store: Store) -> None:
        self._subject, self._side, self._job, self._store = subject, side, job, store
        self._passes = Passes(subject, side, job)
        self._placer = Placer(subject, side, job, not (self._passes.compiled or self._passes.quantised))
        self._loaded = subject.state()
        self._kept: dict[int, tuple[PassWithModel, Outcome]] = {}  # this step's passes, by number
        self._count = 0
        self._optimizer_state: list[torch.Tensor] = []  # what of it goes to the device for a step

    # What the side starts from

    @cached_property
    def _placement(self) -> Placement:
        with self._passes.explained():  # an optimizer is about to write to it
            placement = self._placer.onto_side(self._loaded, is_private=self._job.training is not None)
        parameters = [t for t in placement.values() if isinstance(t, nn.Parameter) and tensors.is_float(t)]
        if (
            self._job.backward
            and self._job.train is not None
            and not any(p.requires_grad for p in parameters)
        ):
            for parameter in parameters:  # saved frozen; its backward pass is still wanted
                parameter.requires_grad_()
        return placement

    def _leaves(self) -> Placement:
        """The same values as new leaves, so that a pass leaves the placement's gradients alone."""
        return convert(self._placement, lambda t: t)

    def info(self) -> SideInfo:
        batch = [t for _, t in trees.split(self._subject.batch)[1]]
        parameters = [t for t in self._loaded.values() if isinstance(t, nn.Parameter)]
        own = coarsest(tensors.dtype_name(t.dtype) for t in parameters or batch)
        with settings.applied(self._side, self._passes.flags), self._passes.attention.applied():
            info = environment.describe(
                self._side,
                coarsest([self._side.get("dtype") or own, self._side.get("autocast")]),
                self._subject.model,
            )
        if self._job.generate:
            info.settings["cache"] = self._side.get("cache") or library.uses_cache(self._subject.model)
        if compiled := self._passes.compiled:
            info.settings["compile"] = next(iter(compiled.values())).backend
        return replace(info, forward_only="a quantised model" if self._passes.quantised else None)

    def about(self) -> tuple[str, str, list[str]]:
        _ = self._batches  # reading them adds to the description
        return self._subject.description, self._subject.batch_description, self._subject.notes

    def batch(self, step: int) -> Recording:
        return batches.to_recording(*self._batches[step % len(self._batches)], self._store)

    @cached_property
    def _batches(self) -> list[tuple[trees.Batch | None, torch.Tensor | None]]:
        return batches.sequence(self._subject, self._job.training)

    def generate(self, prompt: Recording, asked: Prompting) -> Generation:
        return self._passes.with_concessions(
            partial(self._passes.generate, Guide(prompt, self._store), self._leaves(), asked)
        )

    def generated_batch(self, step: int) -> Recording:
        # With no structure, another side fills its own cache object.
        return replace(batches.to_recording(self._passes.generated[step], None, self._store), structure=None)

    def weights(self, names: Collection[str] | None = None, as_loaded: bool = False) -> list[Entry]:
        return [
            Entry(cell.layer, 0, "state", cell.path, tensors.save(self._store, tensor, "state"))
            for cell, tensor in (self._loaded if as_loaded else self._placement).items()
            if names is None or cell.name in names
        ]

    def fingerprints(self) -> list[Entry]:
        return fingerprints(self._placement, self._subject)

    def adopt(self, weights: list[Entry]) -> None:
        self._loaded = with_values(self._loaded, weights, self._store)
        self.reset()

    def imitate(self, recording: Recording, freeze: bool) -> None:
        self._passes.modes = {call.layer: call.training for call in recording.calls}
        trained = {(entry.layer, entry.path) for entry in recording.role("param_grad")}
        kept = {id(t) for cell, t in self._placement.items() if (cell.layer, cell.path) in trained}
        for tensor in self._placement.values() if freeze and kept else ():
            tensor.requires_grad_(id(tensor) in kept and tensors.is_float(tensor))

    def reset(self) -> None:
        self._passes.attributes, self._kept, self._optimizer_state = [], {}, []
        for name in ("_placement", "_optimizer"):
            vars(self).pop(name, None)

    def overflowed(self) -> list[tuple[str, str]]:
        def infinities(tensor: torch.Tensor) -> int:  # in a buffer, -inf is a mask
            return int((tensor.isinf() if isinstance(tensor, nn.Parameter) else tensor.isposinf()).sum())

        return [
            (cell.layer, cell.path)
            for cell, tensor in self._placement.items()
            if tensor.dtype == torch.float16 != self._loaded[cell].dtype
            and tensors.is_dense(tensor)
            and infinities(tensor) > infinities(self._loaded[cell])
        ]

    def switches(self, call: Call) -> Switches:
        return switches.for_call(self._side, self.info().settings, call)

    def steadying_switches(self) -> Switches:
        return switches.steadying(self._side, self.info().settings)

    # Whole passes

    def size(self, source: Recording, measure: bool) -> int:
        state = {id(t): t for t in self._placement.values() if t.requires_grad or not measure}
        weights = sum(t.numel() * t.element_size() for t in state.values())
        if not measure:
            batch = (entry.tensor for entry in source.role("batch"))
            return 4 * weights + sum(
                t.size * (10_000 if format_of(t.dtype) else weights // 25) for t in batch
            )
        guide = Guide(source, self._store)
        capture = self._passes.first_run(
            0, Recorder(None, guide), guide, self._leaves(), backward=False
        ).capture
        assert capture is not None
        made = [entry.tensor for entry in capture.recording.entries if entry.alias_of is None]
        activations = sum(t.size * storage_of(t.dtype).itemsize for t in made)
        if self._job.backward and not self._job.layers:
            return 2 * activations + weights
        return (1 + self._job.backward) * activations

    def _keep(self, step: int, outcome: Outcome, placement: Placement, values: Recording | None) -> Numbered:
        """Number a pass. Its calls are replayed on `values`, by default its own."""
        assert outcome.capture is not None
        outcome.outputs, recording = [], outcome.capture.recording
        guide = Guide(values or recording, self._store)
        guide.complete(recording)
        stage = PassWithModel(
            self._side, outcome.capture, guide, self._subject, self._passes, placement, step
        )
        self._kept[self._count] = stage, outcome
        self._count += 1
        return self._count - 1, recording

    def record(self, step: int, source: Recording, leader: Recording | None = None) -> Numbered:
        self._kept.clear()
        guide, training = Guide(source, self._store), self._job.training is not None
        sink = recorder(self._store, guide, leader)
        outcome = self._passes.first_run(
            step, sink, guide, self._placement, backward=self._job.backward, keep=training
        )
        assert outcome.capture is not None
        recording = outcome.capture.recording
        recording.entries += [
            replace(e, owner=-1, alias_of=None, control=None) for e in source.role("batch", "target")
        ]
        recording.structure = source.structure
        recording.notes += self._passes.concessions.notes(self._passes.device)
        if outcome.loss_arguments:
            recording.calls[0].diagnoses += self._passes.diagnose_loss(outcome.loss_arguments, self._store)
            outcome.loss_arguments = None
        if self._job.no_dropout:
            rates = ((name, pieces.dropout_rates(layer)) for name, layer in self._subject.layers.items())
            recording.dropout = {
                state_name(name, path): rate for name, own in rates for path, rate in own.items()
            }
        return self._keep(step, outcome, self._placement, None)

    def control(self, step: int, free: Recording, dtype: str | None, everywhere: bool) -> Numbered:
        if any(COLLECTIVE in call.ops for call in free.calls):
            raise ReplayError("it talks to other ranks")
        if any(COMPILED in call.ops and call.layer not in self._passes.compiled for call in free.calls):
            raise ReplayError("a part of it runs as one piece")
        guide, noise, training = (
            Guide(free, self._store),
            RoundingNoise(dtype, step),
            self._job.training is not None,
        )
        if training:
            self._kept.clear()
            for tensor in {id(t): t for t in self._placement.values()}.values():
                noise.jitter(tensor)
        placement = self._placement if training else self._placer.jittered(self._placement, noise, dtype)
        sink = Measurer(guide, everywhere)
        try:
            outcome = self._passes.run(
                step,
                sink,
                guide,
                placement,
                backward=free.backward,
                keep=training,
                noise=noise,
                compiles=False,
                whole=_pieces(free),
            )
        except DivergenceError as error:
            raise ReplayError(summary(error.__cause__ or error)) from None
        return self._keep(step, outcome, placement, free)

    def follow(
        self, step: int, leader: Recording, tolerance: Tolerance | None, through: str | None
    ) -> Numbered:
        guide, weights = Guide(leader, self._store), [e for e in leader.role("state") if e.tensor.ref]
        if weights:
            placement = with_values(self._placement, weights, self._store)
        else:  # new leaves either way, so that the gradients of a recorded training step survive
            placement = self._placer.rounded_through(self._placement, through)
        backward = self._job.backward and leader.backward
        outcome = self._passes.run(
            step, Follower(guide, tolerance), guide, placement, backward=backward, whole=_pieces(leader)
        )
        return self._keep(step, outcome, placement, leader)

    def match(self, source: Recording, pairing: Pairing) -> Recording:
        guide = Guide(source, self._store)
        sink = Matcher(guide, pairing)
        capture = self._passes.run(pairing.step, sink, guide, self._leaves(), backward=False).capture
        assert capture is not None
        return capture.recording

    def optimisation_fault(self, number: int) -> Inner | None:
        return None

    def uncompiled(self, number: int) -> Numbered:
        stage = self._kept[number][0]
        sink, backward = Recorder(self._store, stage.guide), stage.capture.recording.backward
        placement = convert(stage.placement, lambda tensor: tensor)
        try:
            outcome = self._passes.run(
                stage.step, sink, stage.guide, placement, backward=backward, compiles=False
            )
        except DivergenceError as error:
            raise ReplayError(summary(error.__cause__ or error)) from None
        return self._keep(stage.step, outcome, placement, None)

    def unwatched(self, number: int, backward: bool) -> dict[Slot, Array]:
        """Watching only reads gradients, so the backward pass is repeated only if the graphs differ."""
        stage, outcome = self._kept[number]
        if backward != self._job.backward:
            return self._plain(stage, backward=False, inference=True)[1]
        if "" in self._passes.compiled:
            return {}  # nothing inside it was watched
        graph, found = self._plain(stage, backward=False)
        return self._plain(stage, backward=True)[1] if backward and graph != outcome.graph else found

    def _plain(
        self, stage: PassWithModel, backward: bool, inference: bool = False
    ) -> tuple[list[str], dict[Slot, Array]]:
        # Shared draws, and parameters that must be restored, cannot do without the layer boundaries.
        drew = self._job.share_draws and bool(stage.guide.recording.role("draw"))
        sink = Recorder(None, stage.guide) if drew or stage.capture.written_parameters else None
        placement = self._leaves()
        outcome = self._passes.run(
            stage.step, sink, stage.guide, placement, backward=backward, keep=True, inference=inference
        )
        found = {Slot("", 0, "output", path): tensors.to_array(t) for path, t in outcome.outputs}
        for cell, tensor in placement.items():
            if tensor.grad is not None:
                found[Slot(cell.layer, 0, "param_grad", cell.path)] = tensors.to_array(tensor.grad)
        return outcome.graph, found

    def seconds(self, source: Recording) -> float:
        placement = self._passes.on_device(convert(self._placement, torch.clone))
        guide = Guide(source, self._store)
        start = time.perf_counter()
        outputs = self._passes.run(0, None, guide, placement, backward=self._job.backward).outputs
        gradients = [t.grad for t in placement.values() if t.grad is not None]
        for tensor in [t for _, t in outputs[:1]] + gradients[:1]:
            tensor.cpu()  # waits for the device
        return time.perf_counter() - start

    def lacking_determinism(self, source: Recording) -> list[str]:
        before, self._passes.flags = self._passes.flags, {**self._passes.flags, "deterministic": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.seconds(source)
            finally:
                self._passes.flags = before
        found = (re.match(r"(.+?) does not have a deterministic impl", str(w.message)) for w in caught)
        return sorted({match[1] for match in found if match})

    def repair(self, number: int, slots: Collection[Slot], backward: bool) -> list[Entry]:
        stage = self._kept[number][0]
        sink = Repairer(stage.guide, stage.capture.recording, slots)
        self._passes.run(stage.step, sink, stage.guide, self._leaves(), backward=backward)
        return sink.results

    def try_lines(self, number: int, lines: list[str], right: Recording, backward: bool) -> Trial:
        stage, outcome = self._kept[number][0], Outcome()
        sink = Measurer(Guide(right, self._store), everywhere=True)
        try:
            self._passes.run(
                stage.step, sink, stage.guide, self._leaves(), backward=backward, lines=lines, outcome=outcome
            )
        except DivergenceError:
            failed = outcome.capture and outcome.capture.failed
            return Trial(Recording(), failed[0] if failed else "")
        assert outcome.capture is not None
        return Trial(outcome.capture.recording, None)

    # Single calls

    def _stored(self, number: int) -> PassWithModel:
        return self._kept[number][0]

    def _attempts(self, number: int, key: CallKey, variant: Variant) -> Iterator[Replay]:
        stage = self._kept[number][0]
        yield Replay(stage, key, variant)
        if variant.reference:
            yield Replay(stage, key, variant, dense=False)
        if stage.capture.plans[stage.positions[key]].end > stage.positions[key] + 1:
            yield Replay(stage, key, variant, stub=False, dense=False)

    # Training

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        assert self._job.training is not None
        return make_optimizer(self._job.training, self._trained())

    def _trained(self) -> list[torch.Tensor]:
        return list({id(t): t for t in self._placement.values() if t.requires_grad}.values())

    def update(self, number: int, check: bool) -> tuple[dict[str, str], list[Entry]]:
        assert self._job.training is not None
        stage, outcome = self._kept[number]
        # The next step starts from all that this pass left behind, as in the user's own loop.
        self._passes.attributes = outcome.attributes
        vars(self)["_placement"] = {c: t if t.is_leaf else t.detach() for c, t in outcome.state.items()}
        for parameter, values in stage.capture.written_parameters:
            parameter.data = values.to(parameter.device)
        parameters = self._trained()
        with self._passes.explained(), settings.applied(self._side, self._passes.flags):
            resting.move([*parameters, *self._optimizer_state], self._passes.device)
            if self._job.training.clip:
                nn.utils.clip_grad_norm_(parameters, self._job.training.clip)
            update = updates.Update(self._optimizer, self._placement, check)
            self._optimizer.step()
            entries = update.entries(self._store)
            self._optimizer.zero_grad()
            # Some state, such as the count of steps, belongs on the host even during a step.
            self._optimizer_state = [t for t in tensors_in(dict(self._optimizer.state)) if not t.is_cpu]
            resting.move([*parameters, *self._optimizer_state], resting.HOST)
        return updates.options(self._optimizer), entries


def _pieces(recording: Recording) -> list[str]:
    return [call.layer for call in recording.calls if COMPILED in call.ops]
