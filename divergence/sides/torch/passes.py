"""Runs the whole model once on one side, forward and backward, and leaves no trace on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch.autograd.graph import get_gradient_edge

from divergence.errors import DivergenceError
from divergence.sides import host
from divergence.sides.base import Prompting
from divergence.sides.failures import raise_if_ours
from divergence.sides.layers import select
from divergence.sides.patching import patched
from divergence.sides.sinks import Guide, Recorder, Sink
from divergence.sides.torch import (
    batches,
    environment,
    failures,
    internals,
    pieces,
    resting,
    settings,
    tensors,
    trees,
)
from divergence.sides.torch.attributes import Snapshot
from divergence.sides.torch.capture import attention_masks, counting
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.device_parity import device_parity
from divergence.sides.torch.fixed_devices import (
    ALL_CONCESSIONS,
    DeviceWorkarounds,
    is_about_devices,
    require_device,
    with_lengths_as_lists,
)
from divergence.sides.torch.language import library
from divergence.sides.torch.language.generate import generate
from divergence.sides.torch.quantised import quantisation_of
from divergence.sides.torch.replay import loss_ops
from divergence.sides.torch.replay.arithmetic import EmulateTf32
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.subject import Placement, Subject, for_pass, install
from divergence.sides.torch.training import make_loss
from divergence.spec import Job, SideSpec
from divergence.terms import EFFECT, Slot
from divergence.trace.generation import Generation
from divergence.trace.schema import Diagnosis, Store

T = TypeVar("T")
# Under a dispatch mode, `reshape` leaves a view's node in place of this one. Both only reshape the gradient.
_RESHAPE = "ReshapeAliasBackward0"
# What torch says when a model, as wav2vec2 does in training, sets that flag on an input that has a gradient.
_SETS_REQUIRES_GRAD = "only change requires_grad flags of leaf"


@dataclass
class Outcome:
    capture: Capture | None = None
    outputs: trees.Leaves = field(default_factory=list)
    graph: list[str] = field(default_factory=list)  # the kinds of node that the backward pass would run
    # In training, the modules and their state as the pass left them: where the next step starts.
    attributes: list[Snapshot] = field(default_factory=list)
    state: Placement = field(default_factory=dict)
    loss_arguments: loss_ops.LossArguments | None = None


class Passes:
    def __init__(self, subject: Subject, side: SideSpec, job: Job) -> None:
        self._subject, self._side, self._job = subject, side, job
        host.refuse_other_settings(side, settings.NAMES, "a torch model")
        self.device, self.concessions = environment.require(side), DeviceWorkarounds()
        self._layers = select(subject.layers, job.layers, job.depth)
        self.compiled = pieces.compiled_on(side, subject.model, subject.anatomy.compiled())
        self.quantised = [name for name, layer in subject.layers.items() if quantisation_of(layer)]
        self.attention = library.Attention(subject.layers, side)
        self.flags = settings.read_flags()  # what the side's own settings go on top of
        self.attributes: list[Snapshot] = []
        self._with_accumulation_hooks = [
            n for n, c in subject.cells.items() if internals.has_accumulation_hooks(c.get())
        ][:3]
        self.has_no_dropout, self._differentiates_inputs = job.no_dropout, True
        self._most_calls, self._is_counted = counting.MOST_CALLS, False
        self.modes: dict[str, bool] = {}
        self.generated: dict[int, trees.Batch] = {}  # the arguments of some steps of a generation
        if side.get("cache") and not job.generate:
            raise DivergenceError("cache= applies to generation. Add --generate N.")

    @property
    def zeroes_hidden_dropout(self) -> bool:
        """That takes a function mode, which a compiler would trace."""
        return self._job.share_draws and not self.has_no_dropout and not self.compiled

    @contextmanager
    def explained(self, outcome: Outcome | None = None) -> Iterator[None]:
        """Turn a failure of the model into a message that names the layer."""
        try:
            yield
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            raise failures.explain(
                error, self._side, self._subject, outcome.capture if outcome else None
            ) from error

    def run(
        self,
        step: int,
        sink: Sink | None,
        source: Guide,
        placement: Placement,
        *,
        backward: bool,
        keep: bool = False,
        noise: RoundingNoise | None = None,
        lines: Sequence[str] = (),
        outcome: Outcome | None = None,
        compiles: bool = True,
        whole: Collection[str] = (),
        inference: bool = False,
    ) -> Outcome:
        """Unwatched if there is no sink. Otherwise only with `keep` do the parameters get a `.grad`.

        `lines` of Python change the model first. An `outcome` that is given is filled even if the pass fails.
        The layers inside those of `whole` count as their own code. With `inference`, gradients are off.
        """
        subject, job, side, outcome = self._subject, self._job, self._side, outcome or Outcome()
        compiled = self.compiled if compiles else {}
        sealed: dict[str, pieces.Run] = {
            **dict.fromkeys(self.quantised, pieces.as_it_is),
            **{n: c.run for n, c in compiled.items()},
        }
        layers = {**self._layers, **{name: subject.layers[name] for name in sealed}}
        layers = pieces.outside(layers, [*sealed, *whole])
        if sealed and sink is None:  # only at a boundary can a piece be run as it is
            sink = Recorder(None, source)
        tensors.release_memory()
        with ExitStack() as stack:
            stack.enter_context(self.explained(outcome))
            state = self._prepare(stack, placement, step)
            stack.enter_context(torch.no_grad() if inference else nullcontext())
            (args, kwargs), targets, leaves = batches.from_recording(
                source,
                self.generated.get(step, subject.batch),
                side,
                job.backward and not inference and self._differentiates_inputs,
                step in self.generated,
            )
            if noise:
                for tensor in {id(t): t for _, t in trees.split((args, kwargs))[1]}.values():
                    noise.jitter(tensor)
            exec("\n".join(lines), {"torch": torch, "model": subject.model})
            capture = None
            if sink is not None:  # only now: installing a cuDNN RNN moves its weights
                capture = outcome.capture = Capture(
                    sink,
                    subject,
                    state,
                    self.device,
                    backward=backward,
                    keep_parameter_grads=keep,
                    draw_key=str(step) if job.share_draws else None,
                )
                capture.sealed = sealed
                capture.most_calls = self._most_calls
                stack.callback(capture.close)
                for name in self._with_accumulation_hooks:
                    capture.skip(
                        f"the post-accumulate hook of {name}", "it was not run, since it may change the model"
                    )
                capture.mark_parameters(self._layers if job.layers else None)
            if side.get("tf32") == "emulate":
                stack.enter_context(EmulateTf32())
            stack.enter_context(noise or nullcontext())
            training = any(layer.training for layer in subject.layers.values())
            zeroed = (
                (capture.dropout_zeroed if capture else lambda: None) if self.zeroes_hidden_dropout else None
            )
            with (
                settings.autocast(self.device.type, side.get("autocast")),
                device_parity(side, training, zeroed),
                self.concessions.applied(self.device),
                pieces.uncompiled(not compiled),
                internals.without_checkpointing(outcome.graph.append)
                if capture and not compiled
                else nullcontext(),
                capture.watching(layers) if capture else nullcontext(),
            ):
                result = subject.model(*args, **kwargs)
            outcome.outputs = [(path, t) for path, t in trees.split(result)[1] if tensors.is_readable(t)]
            if capture:
                failures.require_loaded(subject, capture.recording)
            require_device((tensor for _, tensor in outcome.outputs), self.device)
            nodes = _nodes(_ends(outcome))
            outcome.graph += map(_node_name, nodes)
            leaves += [tensor for tensor in state.values() if tensor.requires_grad]
            if backward and job.training:
                if keep and capture and not noise:
                    outcome.loss_arguments = loss_ops.LossArguments((result, targets))
                self._from_loss(self._loss(result, targets), outcome, leaves)
                outcome.attributes = [Snapshot(layer) for layer in subject.layers.values()]
                outcome.state = subject.state()
            elif backward:
                _from_upstream(source, outcome, leaves, _kept_losses(subject))
        outcome.outputs = [(path, tensor.detach()) for path, tensor in outcome.outputs]
        del result, args, kwargs  # so that `nodes` alone holds the graph
        _free(nodes)
        return outcome

    def with_concessions(self, attempt: Callable[[], T]) -> T:
        """If it fails over devices or its inputs' gradients, keep the first concession with which it runs."""
        try:
            return attempt()
        except DivergenceError as error:
            if _SETS_REQUIRES_GRAD in str(error) and self._differentiates_inputs:
                self._differentiates_inputs = False
                return self.with_concessions(attempt)
            if not is_about_devices(error.__cause__):
                raise
            before = self.concessions
            for self.concessions in ALL_CONCESSIONS:
                with suppress(DivergenceError):
                    return attempt()
            self.concessions = before
            raise

    def first_run(
        self, step: int, sink: Sink, source: Guide, placement: Placement, **options: Any
    ) -> Outcome:
        """As `run`, but it makes concessions, and a model with too many calls is refused at once."""
        attempt = partial(self.run, step, sink, source, placement, **options)
        if self._subject.missing and self.compiled:  # to see which weights it reads
            self.run(step, Recorder(None, source), source, placement, backward=False, compiles=False)
        if not self._is_counted:
            with suppress(counting.ManyCalls), patched(self, "_most_calls", counting.COUNTED_FROM):
                return self.with_concessions(attempt)
            unwatched = partial(self.run, step, None, source, placement, backward=False)
            counting.require_few_enough(self._layers, unwatched)
            self._is_counted = True
        return self.with_concessions(attempt)

    def generate(self, prompt: Guide, placement: Placement, asked: Prompting) -> Generation:
        side, model = self._side, self._subject.model
        assert self._job.generate is not None
        if self.compiled:
            raise DivergenceError(
                "--generate would compile the model again for every length. Use compile=off."
            )
        with ExitStack() as stack:
            stack.enter_context(self.explained())
            self._prepare(stack, placement, 0)
            batch = batches.from_recording(prompt, self._subject.batch, side, backward=False)[0]
            stack.enter_context(EmulateTf32() if side.get("tf32") == "emulate" else nullcontext())
            stack.enter_context(settings.autocast(self.device.type, side.get("autocast")))
            stack.enter_context(pieces.uncompiled())
            stack.enter_context(self.concessions.applied(self.device))
            generation, self.generated = generate(model, batch, side, self._job.generate, asked)
        return generation

    def _prepare(self, stack: ExitStack, placement: Placement, step: int) -> Placement:
        """Gives the state as the model then has it."""
        subject = self._subject
        parameters = [tensor for tensor in placement.values() if isinstance(tensor, torch.nn.Parameter)]
        for parameter in parameters:
            parameter.grad = None
        stack.enter_context(resting.on_device(parameters, self.device))
        state = self.on_device(for_pass(placement))
        stack.enter_context(subject.borrowed(subject.layers.values(), state))
        stack.enter_context(settings.applied(self._side, self.flags))
        stack.enter_context(self.attention.applied())
        stack.enter_context(settings.seeded(self.device, step))
        stack.enter_context(subject.anatomy.scope(self.device))
        stack.enter_context(torch.set_grad_enabled(self._job.backward))
        # The backward pass names its leaves, to spare tensors that are the caller's. A reentrant
        # checkpoint would refuse that, though it reaches nothing but those leaves here.
        stack.enter_context(internals.reentrant_checkpoints_allowed())
        hooked = {id(t): (t, subject.cells.get(cell.name)) for cell, t in state.items() if t.requires_grad}
        for tensor, own in hooked.values():
            for hook in internals.gradient_hooks(own.get()) if own else ():
                stack.callback(tensor.register_hook(hook).remove)
        for snapshot in self.attributes:
            snapshot.restore()
        if self._job.train is not None:
            subject.model.train(self._job.train)
        if self.has_no_dropout:
            stack.enter_context(pieces.without_dropout(subject.layers.values()))
        for name in self.modes.keys() & subject.layers.keys():
            subject.layers[name].training = self.modes[name]
        stack.enter_context(patched(torch, "ctc_loss", with_lengths_as_lists(torch.ctc_loss)))
        install(state, subject.layers.values())
        return state

    def on_device(self, state: Placement) -> Placement:
        return self.concessions.placed(self._subject, state, self.device)

    def diagnose_loss(self, arguments: loss_ops.LossArguments, store: Store) -> list[Diagnosis]:
        with self.explained(), settings.applied(self._side, self.flags), settings.seeded(self.device, 0):
            return arguments.diagnoses(self._loss, store)

    @cached_property
    def _loss(self) -> Callable[[Any, torch.Tensor | None], torch.Tensor]:
        assert self._job.training is not None
        return make_loss(self._job.training)

    @staticmethod
    def _from_loss(loss: torch.Tensor, outcome: Outcome, leaves: list[torch.Tensor]) -> None:
        if capture := outcome.capture:
            capture.recording.loss, capture.recording.backward = float(loss.detach()), True
            capture.gradients.attach(get_gradient_edge(tensor) for _, tensor in _ends(outcome))
        loss.backward(inputs=leaves)


def _ends(outcome: Outcome) -> trees.Leaves:
    return [(path, t) for path, t in outcome.outputs if t.requires_grad and tensors.is_dense(t)]


def _kept_losses(subject: Subject) -> trees.Leaves:
    """A loss that a layer keeps on itself, such as a router's, is for the user to add to theirs."""
    return [(EFFECT + cell.name, t) for cell, t in subject.state().items() if t.grad_fn and t.numel() == 1]


def _nodes(ends: trees.Leaves) -> list[Any]:
    nodes: dict[Any, None] = {}
    stack: list[Any] = [tensor.grad_fn for _, tensor in ends]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes[node] = None
            stack.extend(following for following, _ in node.next_functions)
    return list(nodes)


def _node_name(node: Any) -> str:
    return "ViewBackward0" if node.name() == _RESHAPE else node.name()


def _free(nodes: list[Any]) -> None:
    """Newest first. Torch frees nodes that Python has seen by recursion, which a long loop overflows."""
    nodes.sort(key=internals.node_number)
    while nodes:
        nodes.pop()


def _from_upstream(source: Guide, outcome: Outcome, leaves: list[torch.Tensor], losses: trees.Leaves) -> None:
    capture, ends = outcome.capture, _ends(outcome) + losses
    if not source.recording.role("upstream", "output_grad"):  # a cache's form changes with its library
        ends = [(path, t) for path, t in ends if not Slot("", 0, "output", path).is_carried] or ends
    # A pass that is guided, or that checks one, takes its gradients from the source as they are.
    padding = capture.recording.padding if capture and not source.recording.role("upstream") else None
    with internals.unwatched():
        edges = [get_gradient_edge(tensor) for _, tensor in ends]
        kinds = [(path, tuple(t.shape), t.dtype, t.device) for path, t in ends]
        if capture and not ends and (last := capture.last_differentiable()):
            edges, kinds = [last[0]], [last[1]]
        given = [batches.upstream(source, path, shape, dtype) for path, shape, dtype, _ in kinds]
        given = [
            None if seed is None else attention_masks.without_leading_pads(seed, padding) for seed in given
        ]
        seeds = [seed.to(kind[3], kind[2]) for kind, seed in zip(kinds, given) if seed is not None]
        edges = [edge for edge, seed in zip(edges, given) if seed is not None]
        kinds = [kind for kind, seed in zip(kinds, given) if seed is not None]
        if capture and seeds:
            capture.recording.backward = True
            for kind, seed in zip(kinds, seeds):
                capture.note_upstream(kind[0], seed)
            capture.gradients.attach(edges)
    if seeds and leaves:
        torch.autograd.backward(edges, seeds, inputs=leaves)
