"""Summarises every call, loss and optimizer step of a script. It reads tensors, and changes none."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from divergence.numerics import sketch, summary, thresholds
from divergence.sides import summaries
from divergence.sides.summaries import Steps
from divergence.sides.torch import tensors, trees, updates
from divergence.sides.torch.capture import attention_masks, sources, values
from divergence.sides.torch.observe import models
from divergence.sides.torch.observe.episode import number
from divergence.sides.torch.observe.models import Found
from divergence.sides.torch.observe.optimizers import parameters_of
from divergence.sides.torch.observe.self_checks import LatestOutputs, SampleWeight, WeightSample, state_norms
from divergence.sides.torch.observe.tensor_summaries import summarise, summarise_by_row
from divergence.trace.generation import Generation
from divergence.trace.schema import Clipping, Stored
from divergence.trace.summaries import BACKWARD, CallSummary, LossSummary, UpdateSummary

_MOST_LABELS = 1024


def _of_a_structure(structure: Any) -> dict[str, Stored]:
    """Its tensors, and its other values that can be compared."""
    others: list[tuple[str, Any]] = []
    leaves = trees.split(structure, other=lambda *found: others.append(found))[1]
    made = ((path, values.as_tensor(value)) for path, value in others if not values.carries_no_result(value))
    return _of_tensors([*leaves, *((path, tensor) for path, tensor in made if tensor is not None)])


def _of_tensors(leaves: trees.Leaves) -> dict[str, Stored]:
    readable = [(path, tensor) for path, tensor in leaves if tensors.is_readable(tensor)]
    return summaries.by_name(readable, tensors.is_float, lambda each: summarise(each, as_whole=False).whole)


def _by_row(
    leaves: trees.Leaves, whole: dict[str, Stored], rows: summary.Rows, are_inputs: bool
) -> dict[str, Stored]:
    found = {}
    for path, tensor in leaves:
        known, may_be_padded = whole.get(path), are_inputs or not tensors.is_float(tensor)
        if (
            known
            and known.shape == tensor.shape
            and (signs := summary.row_signs(known.shape, rows, may_be_padded))
        ):
            has_masks = sketch.unpack(known.dtype, known.sketch or "").skipped > 0
            found[path] = summarise_by_row(tensor, signs, has_masks)
    return found


def _mode_matters(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase):
        return layer.dropout > 0 and layer.num_layers > 1
    rate = layer.dropout if isinstance(layer, nn.MultiheadAttention) else vars(layer).get("p", 0)
    is_dropout = isinstance(layer, nn.MultiheadAttention) or "Dropout" in type(layer).__name__
    return bool(vars(layer).get("track_running_stats")) or (is_dropout and rate > 0)


class StepSummariser:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._owners: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._probes: dict[int, SampleWeight] = {}  # by the id of the optimizer's first weight
        self._samples: dict[int, WeightSample] = {}  # likewise
        self._outputs = LatestOutputs()
        self._latest: CallSummary | None = None
        self._rows = summary.Rows(0, 0)  # of the latest call
        self._differentiable: list[weakref.ref[torch.Tensor]] = []  # the inputs of the latest call that are
        self._tokens: torch.Tensor | None = None  # those of the latest call, on the host
        self._by_layer = False  # the latest call has a recording too
        self._has_evaluated = False
        self._loss_scale: float | None = None
        self._clipping: Clipping | None = None
        self._stepping: (
            tuple[weakref.ref[torch.optim.Optimizer], UpdateSummary, SampleWeight | None] | None
        ) = None

    # Calls

    def before_call(self, found: Found, given: trees.Batch, by_layer: bool) -> CallSummary:
        leaves = trees.split(given, trees.map_batch)[1]
        self._owners[found.owner], self._by_layer = found.name, by_layer
        device = next(found.module.parameters(), torch.empty(0)).device.type
        has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        call = CallSummary(
            found.name,
            found.prefix,
            torch.is_grad_enabled(),
            by_layer,
            found.module.training,
            {name: layer.training for name, layer in models.named(found.module) if _mode_matters(layer)},
            tensors.dtype_name(torch.get_autocast_dtype(device)) if has_autocast else None,
            self._continues(leaves),
            _of_tensors(leaves),
        )
        self._rows = self._steps.next_rows(call, attention_masks.real_positions(found.module, given))
        call.inputs_by_row = _by_row(leaves, call.inputs, self._rows, are_inputs=True)
        call.fed_back, call.script_line = self._outputs.among(call.inputs), sources.own_line()
        call.weights_moved = max((sample.moved() for sample in self._samples.values()), default=0.0)
        self._latest = call
        self._differentiable = [weakref.ref(t) for _, t in leaves if t.requires_grad and t.is_leaf]
        self._steps.current.calls.append(call)
        return call

    def after_call(self, call: CallSummary, result: Any) -> None:
        call.outputs = _of_a_structure(result)
        leaves = trees.split(result)[1]
        call.outputs_by_row = _by_row(leaves, call.outputs, self._rows, are_inputs=False)
        self._outputs.note(call.outputs, leaves)

    def generated(self, generation: Generation) -> None:
        self._steps.current.generations.append(generation)

    def _continues(self, leaves: trees.Leaves) -> bool:
        """Whether the call is a step of a loop that generates tokens."""
        first = leaves[0][1] if leaves and not torch.is_grad_enabled() else None
        is_tokens = (
            first is not None and first.dtype == torch.int64 and first.dim() == 2 and tensors.is_dense(first)
        )
        before, self._tokens = (
            self._tokens,
            first.to("cpu", copy=True) if first is not None and is_tokens else None,
        )
        if before is None or self._tokens is None or len(before) != len(self._tokens):
            return False
        kept = self._tokens[:, :-1]
        return not kept.numel() or torch.equal(kept, before[:, -kept.shape[1] :])

    # Losses

    def loss(self, function: str, given: dict[str, Any], result: Any) -> None:
        options = {
            f"{function}.{k}": repr(v) for k, v in given.items() if isinstance(v, bool | int | float | str)
        }
        targets = [(k, v) for k, v in given.items() if isinstance(v, torch.Tensor) and not v.requires_grad]
        loss = LossSummary(
            function, torch.is_grad_enabled(), self._by_layer, options, _of_tensors(targets), number(result)
        )
        loss.fed_back = self._outputs.among(loss.targets)
        if not (loss.with_gradients or self._has_evaluated):
            self._has_evaluated = True
            whole_numbers = ((k, v) for k, v in targets if v.dtype == torch.int64 and tensors.is_dense(v))
            loss.labels = {name: labels.flatten()[:_MOST_LABELS].tolist() for name, labels in whole_numbers}
        self._steps.current.losses.append(loss)

    def scaled(self, scale: float) -> None:
        self._loss_scale = scale

    def before_backward(self) -> None:
        for probe in self._probes.values():
            if not probe.was_cleared and (weight := probe.weight()) is not None:
                probe.was_cleared = (
                    weight.grad is None or not summarise([weight.grad], with_checksum=False).norms[0]
                )

    def backward(self, loss: Any, returned: Sequence[torch.Tensor | None]) -> None:
        """`returned` has the gradients that `torch.autograd.grad` gave."""
        value = number(loss)
        unscaled = None if value is None else value / (self._loss_scale or 1.0)
        self._steps.current.losses.append(LossSummary(BACKWARD, True, self._by_layer, value=unscaled))
        inputs = (reference() for reference in self._differentiable)
        self._note_gradients("inputs' gradients", [x.grad for x in inputs if x is not None])
        self._note_gradients("returned gradients", returned)
        if not self._steps.current.trains:  # otherwise they are read as the optimizer steps
            weights = (weight for owner in self._owners for weight in owner.parameters())
            self._note_gradients("weights' gradients", [weight.grad for weight in weights])

    def _note_gradients(self, name: str, gradients: Sequence[torch.Tensor | None]) -> None:
        readable = [each for each in gradients if each is not None and tensors.is_readable(each)]
        if self._latest and readable:
            self._latest.gradients[name] = summarise(readable, with_checksum=False).whole

    def clipped(self, clipping: Clipping) -> None:
        self._clipping = clipping

    # Optimizer steps

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that another one steps from inside its own step does the work of that one."""
        weights = parameters_of(optimizer)
        if self._stepping and (outer := self._stepping[0]()) and type(outer) is not type(optimizer):
            self._stepping[1].options["type"] = type(optimizer).__name__
            return
        names, model = self._names(weights)
        if model is None:
            return
        update = UpdateSummary(model, updates.options(optimizer), self._loss_scale, self._clipping)
        known = self._probes.get(id(weights[0]))
        if known and (weight := known.weight()) is not None:
            update.stale_gradients = None if known.was_cleared is None else not known.was_cleared
            update.state_changed = state_norms(optimizer, weight) != known.state
        else:
            update.weights_before = summarise(weights).whole
        self._stepping = weakref.ref(optimizer), update, _add_gradients(update, weights, names, optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._stepping is None or self._stepping[0]() is not optimizer:
            return
        (_, update, probe), self._stepping, weights = self._stepping, None, parameters_of(optimizer)
        update.weights, self._clipping = summarise(weights).whole, None
        owner = next((module for module, name in self._owners.items() if name == update.model), None)
        if buffers := [
            b
            for b in (owner.buffers() if owner is not None else ())
            if tensors.is_float(b) and tensors.is_readable(b)
        ]:
            update.buffers = summarise(buffers, with_checksum=False).whole
        self._probes.pop(id(weights[0]), None)
        if probe and (weight := probe.weight()) is not None:
            probe.state = state_norms(optimizer, weight)
            self._probes[id(weights[0])] = probe
        self._samples[id(weights[0])] = WeightSample(weights)
        self._steps.current.updates.append(update)

    def _names(self, weights: Sequence[torch.Tensor]) -> tuple[dict[int, str], str | None]:
        """The names of these weights by their ids, and the first model that has been called and holds one."""
        wanted, names, model = set(map(id, weights)), dict[int, str](), None
        for owner, name in self._owners.items():
            for layer_name, layer in models.named(owner):
                for path, weight in layer.named_parameters(layer_name, recurse=False):
                    if id(weight) in wanted:
                        names.setdefault(id(weight), path if model in (None, name) else f"{name}: {path}")
                        model = model or name
        return names, model


def _add_gradients(
    update: UpdateSummary,
    weights: Sequence[torch.Tensor],
    names: dict[int, str],
    optimizer: torch.optim.Optimizer,
) -> SampleWeight | None:
    """A fused optimizer is handed gradients that are still scaled, and divides them itself."""
    trained = [(weight, weight.grad) for weight in weights if weight.grad is not None]
    if not trained:
        return None
    whole, norms = summarise([gradient for _, gradient in trained], with_checksum=False)
    if getattr(optimizer, "grad_scale", None) is None:
        by_weight = {id(weight): norm for (weight, _), norm in zip(trained, norms)}
        named = [w for w in weights if id(w) in names and w.numel() >= thresholds.FEW_ELEMENTS]
        update.gradients = replace(
            whole, shape=(sum(weight.numel() for weight in weights if weight.requires_grad),)
        )
        update.names = tuple(names[id(weight)] for weight in named)
        update.norms = summary.pack_norms([by_weight.get(id(weight), 0.0) for weight in named])
    largest = max(range(len(norms)), key=norms.__getitem__)
    return SampleWeight(weakref.ref(trained[largest][0]), []) if norms[largest] else None
