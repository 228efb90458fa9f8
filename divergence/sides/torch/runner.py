"""One side of a comparison. Its methods take and give plain data, so it can live in another process."""

from __future__ import annotations

import re
import time
import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import Array, coarsest, format_of, storage_of
from divergence.numerics.measure import IDENTICAL, Difference, measure
from divergence.sides.torch import batches, environment, settings, tensors, trees, updates
from divergence.sides.torch.capture import draws
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.capture.sinks import Follower, Guide, Recorder, Repairer
from divergence.sides.torch.passes import Outcome, Passes
from divergence.sides.torch.replay.inspector import Inspector
from divergence.sides.torch.replay.replay import Replay, Stage
from divergence.sides.torch.subject import Placement, Subject, cast, convert, fingerprints, onto, with_values
from divergence.sides.torch.training import make_optimizer
from divergence.spec import Job, SideSpec, Tolerance, Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Diagnosis, Entry, Recording, SideInfo, Store


class Session:
    def __init__(
        self, subject: Subject, side: SideSpec, job: Job, store: Store, state: Placement | None = None
    ) -> None:
        self._subject, self._side, self._job, self._store = subject, side, job, store
        self._passes = Passes(subject, side, job)
        self._master = subject.state() if state is None else state
        self._stage: Stage | None = None
        self._recorded = Outcome()

    # What the side starts from

    @cached_property
    def _placement(self) -> Placement:
        private = self._job.training is not None  # an optimizer is about to write to it
        with self._passes.explained():
            placement = convert(self._master, lambda t: onto(t.clone() if private else t, self._side))
        parameters = [t for t in placement.values() if isinstance(t, nn.Parameter) and tensors.is_float(t)]
        if self._job.backward and not any(p.requires_grad for p in parameters):
            for parameter in parameters:  # saved frozen; its backward pass is still wanted
                parameter.requires_grad_()
        return placement

    def _leaves(self) -> Placement:
        """The same values as new leaves, so that a pass leaves the placement's gradients alone."""
        return convert(self._placement, lambda t: t)

    def info(self) -> SideInfo:
        batch = [t for _, t in trees.split(self._subject.batch)[1]]
        parameters = [t for t in self._master.values() if isinstance(t, nn.Parameter)]
        own = coarsest(tensors.dtype_name(t.dtype) for t in parameters or batch)
        with settings.applied(self._side, self._passes.flags):
            return environment.describe(
                self._side, coarsest([self._side.get("dtype") or own, self._side.get("autocast")])
            )

    def about(self) -> tuple[str, str, list[str]]:
        """The model and the batch in words, and what was changed on loading them."""
        _ = self._batches  # reading them adds to the description
        return self._subject.description, self._subject.batch_description, self._subject.notes

    def given(self, step: int) -> Recording:
        """This side's own batch and targets for a step, before any cast."""
        return batches.to_recording(*self._batches[step % len(self._batches)], self._store)

    @cached_property
    def _batches(self) -> list[tuple[trees.Batch | None, torch.Tensor | None]]:
        return batches.sequence(self._subject, self._job.training)

    def weights(
        self, names: Collection[str] | None = None, cast: bool = True, trained: bool = False
    ) -> list[Entry]:
        """The state in full: as this side holds it now or, without `cast`, as it was loaded."""
        state = self._placement if cast else self._master
        chosen = (
            (cell, t)
            for cell, t in state.items()
            if (names is None or cell.name in names) and (t.requires_grad or not trained)
        )
        return [
            Entry(cell.layer, 0, "state", cell.path, tensors.save(self._store, t, "state"))
            for cell, t in chosen
        ]

    def fingerprints(self) -> list[Entry]:
        """The state as hashes and sketches."""
        return fingerprints(self._placement)

    def adopt(self, weights: list[Entry]) -> None:
        """Take another side's state in place of the one that was loaded here."""
        self._master = with_values(self._master, weights, self._store)
        self.reset()

    def set_modes(self, training: dict[str, bool]) -> None:
        """Put these layers in train or eval mode, as a trace had them."""
        self._passes.modes = training

    def train_only(self, trained: Collection[tuple[str, str]]) -> None:
        """Freeze every parameter but these, by layer and name, as a script had done."""
        kept = {id(t) for cell, t in self._placement.items() if (cell.layer, cell.path) in trained}
        for tensor in self._placement.values():
            if kept and id(tensor) not in kept:
                tensor.requires_grad_(False)

    def reset(self) -> None:
        """Go back to before the first training step."""
        self._passes.attributes, self._stage = [], None
        for name in ("_placement", "_optimizer"):
            vars(self).pop(name, None)

    def overflowed(self) -> list[tuple[str, str]]:
        """The state that the side's cast turned into inf, as layer and name. In a buffer, -inf is a mask."""

        def infinities(tensor: torch.Tensor) -> int:
            return int((tensor.isinf() if isinstance(tensor, nn.Parameter) else tensor.isposinf()).sum())

        return [
            (cell.layer, cell.path)
            for cell, tensor in self._placement.items()
            if tensor.dtype == torch.float16 != self._master[cell].dtype
            and tensors.is_dense(tensor)
            and infinities(tensor) > infinities(self._master[cell])
        ]

    # Whole passes

    def size(self, source: Recording, measure: bool) -> int:
        """The bytes of one recording: a generous guess from the weights and batch, or from a forward pass."""
        state = {id(t): t for t in self._placement.values() if t.requires_grad or not measure}
        weights = sum(t.numel() * t.element_size() for t in state.values())
        if not measure:
            batch = (entry.tensor for entry in source.role("batch"))
            return 4 * weights + sum(
                t.size * (10_000 if format_of(t.dtype) else weights // 25) for t in batch
            )
        guide = Guide(source, self._store)
        capture = self._passes.run(Recorder(None, guide), guide, self._leaves(), backward=False).capture
        assert capture is not None
        made = [entry.tensor for entry in capture.recording.entries if entry.alias_of is None]
        activations = sum(t.size * storage_of(t.dtype).itemsize for t in made)
        return (
            2 * activations + weights
            if self._job.backward and not self._job.layers
            else (1 + self._job.backward) * activations
        )

    def record(self, step: int, source: Recording, store: bool = True) -> Recording:
        """Run free on the source's batch, upstream gradient and draws."""
        self._passes.step, guide, training = step, Guide(source, self._store), self._job.training is not None
        sink = Recorder(self._store if store else None, guide)
        self._recorded = self._passes.run(
            sink, guide, self._placement, backward=self._job.backward, keep=training
        )
        capture, self._recorded.outputs = self._recorded.capture, []
        assert capture is not None
        recording = capture.recording
        recording.entries += [replace(e, owner=-1, alias_of=None) for e in source.role("batch", "target")]
        recording.structure = source.structure
        self._set_stage(capture, self._placement, recording)
        return recording

    def follow(
        self,
        step: int,
        leader: Recording,
        tolerance: Tolerance | None = None,
        through: str | None = None,
        weights: list[Entry] | None = None,
    ) -> Recording:
        """Run guided by the leader, on its `weights` or on this side's own, rounded `through` its dtype."""
        self._passes.step, guide, placement = step, Guide(leader, self._store), self._placement
        if weights:
            placement = with_values(placement, weights, self._store)
        else:  # new leaves either way, so that the gradients of a recorded training step survive
            placement = convert(placement, lambda t: cast(t, through).to(t.dtype))
        capture = self._passes.run(
            Follower(guide, tolerance), guide, placement, backward=self._job.backward and leader.backward
        ).capture
        assert capture is not None
        self._set_stage(capture, placement, leader)
        return capture.recording

    def _set_stage(self, capture: Capture, placement: Placement, values: Recording) -> None:
        guide = Guide(values, self._store)
        self._stage = Stage(
            self._subject, self._side, self._passes.flags, placement, capture, guide, self._job.share_draws
        )

    def resume(self, capture: Capture, flags: dict[str, Any]) -> None:
        """Make a pass that someone else ran the one to replay from."""
        self._passes.flags = flags
        self._set_stage(capture, self._placement, capture.recording)

    def unwatched(self) -> Difference:
        """Run the last recorded pass again with nothing attached, and give the widest difference.

        Watching only reads gradients, so the backward pass is repeated only if the graphs differ.
        If the results differ, a second run tells what the side varies by on its own; only more counts.
        """
        assert self._stage is not None
        guide = self._stage.guide
        graph, first = self._plain(guide, backward=False)
        backward = self._job.backward and graph != self._recorded.graph
        first = self._plain(guide, True)[1] if backward else first
        watched = _widest(measure(a, b) for slot, b in first.items() if (a := guide.values(slot)) is not None)
        if watched.identical:
            return watched
        second = self._plain(guide, backward)[1]
        spread = _widest(measure(a, second[slot]) for slot, a in first.items() if slot in second)
        return watched if watched.rel > 4 * spread.rel else IDENTICAL

    def _plain(self, guide: Guide, backward: bool) -> tuple[list[str], dict[Slot, Array]]:
        assert self._stage is not None
        # Shared draws, and parameters that must be restored, cannot do without the layer boundaries.
        drew = self._job.share_draws and bool(guide.recording.role("draw"))
        sink = Recorder(None, guide) if drew or self._stage.capture.watch.wrote else None
        placement = self._leaves()
        outcome = self._passes.run(sink, guide, placement, backward=backward, keep=True)
        found = {Slot("", 0, "output", path): tensors.to_array(t) for path, t in outcome.outputs}
        for cell, tensor in placement.items():
            if tensor.grad is not None:
                found[Slot(cell.layer, 0, "param_grad", cell.path)] = tensors.to_array(tensor.grad)
        return outcome.graph, found

    def seconds(self, source: Recording) -> float:
        """The wall time of one unwatched pass."""
        start = time.perf_counter()
        placement = self._leaves()
        outputs = self._passes.run(
            None, Guide(source, self._store), placement, backward=self._job.backward
        ).outputs
        for tensor in [t for _, t in outputs[:1]] + [
            t.grad for t in placement.values() if t.grad is not None
        ][:1]:
            tensor.cpu()  # waits for the device
        return time.perf_counter() - start

    def lacking_determinism(self, source: Recording) -> list[str]:
        """The ops that torch says have no deterministic version on this side."""
        before, self._passes.flags = self._passes.flags, {**self._passes.flags, "deterministic": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.seconds(source)
            finally:
                self._passes.flags = before
        found = (re.match(r"(.+?) does not have a deterministic impl", str(w.message)) for w in caught)
        return sorted({match[1] for match in found if match})

    def repair(self, slots: Collection[Slot], backward: bool) -> list[Entry]:
        """Run free with the guided pass's error at `slots` taken out; measure outputs and gradients."""
        assert self._stage is not None
        sink = Repairer(self._stage.guide, self._stage.capture.recording, slots)
        self._passes.run(sink, self._stage.guide, self._leaves(), backward=backward)
        return sink.results

    # Single calls

    def absorb(self, calls: Collection[CallKey]) -> None:
        """Count these calls as their parents' own code: the other side runs them inside a fused kernel."""
        assert self._stage is not None
        self._stage.absorbed = frozenset(calls)

    def _replayed(
        self, key: CallKey, variant: Variant, backward: bool, inspector: Inspector | None = None
    ) -> Replay:
        assert self._stage is not None
        if key not in self._stage.positions:
            raise ReplayError("this side did not make that call")
        position = self._stage.positions[key]
        attempts = [(True, True), *[(True, False)] * variant.reference]
        if self._stage.capture.plans[position].end > position + 1:
            attempts.append((False, False))
        failure = ""
        for stub, dense in attempts:
            replay = Replay(self._stage, key, variant, stub, dense)
            try:
                replay.run(backward, inspector.on if inspector else None)
            except ReplayError as error:
                failure = failure or str(error)
            except DivergenceError:
                raise
            except Exception as error:
                failure = failure or summary(error)
            else:
                return replay
        raise ReplayError(failure)

    def replay(self, key: CallKey, variant: Variant, backward: bool) -> dict[Slot, Array]:
        """What one call's own code makes, run again on the leading side's values."""
        return self._replayed(key, variant, backward).results

    def inspect(
        self, key: CallKey, backward: bool, rerun: bool = False, variant: Variant | None = None
    ) -> list[Diagnosis]:
        """Test each op of one call against float64 or, with `rerun`, against itself."""
        inspector = Inspector(self._store, rerun)
        self._replayed(key, variant or Variant(), backward, inspector)
        return [
            Diagnosis(
                phase, tuple(op for op in inspector.wrong if op.phase == phase), inspector.suspect(phase)
            )
            for phase in ("forward", "backward")[: 1 + backward]
        ]

    # Training

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        assert self._job.training is not None
        parameters = {id(t): t for t in self._placement.values() if t.requires_grad}
        return make_optimizer(self._job.training, list(parameters.values()))

    def nudge(self) -> None:
        """Move every weight by one ULP, up or down."""
        for cell, tensor in self._placement.items():
            if tensor.requires_grad and tensor.is_floating_point():
                towards = torch.where(draws.uniform(cell.name, tensor.shape) < 0.5, -torch.inf, torch.inf)
                values = tensor.detach().cpu()
                tensors.overwrite(tensor, torch.nextafter(values, towards.to(values.dtype)))

    def update(self, check: bool = True) -> tuple[dict[str, str], list[Entry]]:
        """Take the optimizer step for the last recorded pass. Gives its options and checked updates."""
        assert self._job.training is not None
        self._passes.attributes, state = self._recorded.attributes, self._recorded.state
        buffers = {cell: t for cell, t in state.items() if isinstance(t, torch.Tensor)}
        self._placement.update({c: t.detach() for c, t in buffers.items() if not isinstance(t, nn.Parameter)})
        with self._passes.explained(), settings.applied(self._side, self._passes.flags):
            if self._job.training.clip:
                nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], self._job.training.clip)
            update = updates.Update(self._optimizer, self._placement, check)
            self._optimizer.step()
            return updates.options(self._optimizer), update.entries(self._store)


def _widest(differences: Any) -> Difference:
    return max((d for d in differences if not d.identical), key=lambda d: d.rel, default=IDENTICAL)
