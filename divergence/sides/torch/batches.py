"""A batch on its way from one side's files to another side's device."""

from __future__ import annotations

import torch

from divergence.errors import DivergenceError
from divergence.sides.sinks import Guide
from divergence.sides.torch import loaders, tensors, trees
from divergence.sides.torch.capture import draws
from divergence.sides.torch.subject import Subject, onto
from divergence.sides.torch.trees import Batch
from divergence.spec import SideSpec, Training
from divergence.terms import Role, Slot
from divergence.trace.schema import Entry, Recording, Store


def sequence(subject: Subject, training: Training | None) -> list[tuple[Batch | None, torch.Tensor | None]]:
    """The batches that the steps go round, each with its targets."""
    targets = loaders.load_targets(training.targets) if training and training.targets else None
    if training and training.batches:
        return [
            (batch, own if targets is None else targets)
            for batch, own in loaders.load_batches(training.batches, subject)
        ]
    return [(subject.batch, (subject.targets if targets is None else targets) if training else None)]


def to_recording(batch: Batch | None, targets: torch.Tensor | None, store: Store) -> Recording:
    recording = Recording()
    skeleton, leaves = trees.split(batch or ((), {}), trees.map_batch)
    for path, tensor in leaves:
        if not tensors.is_readable(tensor):
            raise DivergenceError(
                f"The batch's tensor {path} is nested or of an unknown dtype. Pass dense tensors."
            )
        stored = tensors.save(store, tensor, "batch")
        recording.entries.append(Entry("", 0, "batch", path, stored, requires_grad=tensor.requires_grad))
    if targets is not None:
        recording.entries.append(Entry("", 0, "target", "", tensors.save(store, targets, "target")))
    try:
        recording.structure = trees.to_json(skeleton) if batch else None
    except TypeError:
        recording.structure = None  # each side then fills its own batch object
    return recording


def _wanting_gradients(source: Recording) -> set[str]:
    """The inputs that had a gradient in a recorded pass. Before any: the first, and those that ask for one.

    Others get none, because a mask that needed one would change the attention kernel.
    """
    if source.calls:
        return source.inputs_with_gradients
    batch = source.role("batch")
    return {e.path for e in batch[:1] if "mask" not in e.path} | {e.path for e in batch if e.requires_grad}


def from_recording(
    source: Guide, own_batch: Batch | None, side: SideSpec, backward: bool, is_generated: bool = False
) -> tuple[Batch, torch.Tensor | None, list[torch.Tensor]]:
    """The source's batch and targets on this side, and the leaves that give its inputs gradients."""
    structure = source.recording.structure
    skeleton = own_batch if structure is None else trees.from_json(structure)
    if skeleton is None:
        raise DivergenceError(
            "The trace's batch is an object that cannot be stored. Pass the same one with --input."
        )
    own = trees.split(own_batch or ((), {}), trees.map_batch)[1]
    sparse = {path: t.layout for path, t in own if getattr(t, "layout", torch.strided) != torch.strided}
    carried = {path: t for path, t in own if is_generated and Slot("", 0, "batch", path).is_carried}
    wanted = _wanting_gradients(source.recording) if backward else set()
    leaves: list[torch.Tensor] = []

    def fill(path: str, _: object, role: Role = "batch") -> torch.Tensor:
        entry = source.entries.get(Slot("", 0, role, path))
        if entry is None and is_generated:  # its library passes this in one version only
            return dict(own)[path].clone()
        if entry is None:
            raise DivergenceError(
                f"The trace does not hold the batch's tensor {path}. Record it again in full."
            )
        values = tensors.from_array(source.store.get(entry.tensor))
        tensor = tensors.laid_out(values, entry.tensor, values.dtype, values.device)
        if path in sparse:
            tensor = tensor.to_sparse(layout=sparse[path])
        if role == "target" or path.endswith("batch_sizes"):  # a packed sequence keeps these on the CPU
            return tensor.to(side.device) if role == "target" else tensor
        if path in carried:  # the side's own work has its own dtypes
            return tensor.to(carried[path].device, carried[path].dtype)
        tensor = onto(tensor, side)
        if path in wanted and tensors.is_float(tensor) and tensors.is_dense(tensor):
            leaves.append(torch.zeros((), requires_grad=True))
            with torch.enable_grad():
                tensor = tensors.differentiable(leaves[-1], tensor)
        return tensor

    batch = trees.map_batch(skeleton, fill)
    return (
        batch,
        fill("", None, "target") if Slot("", 0, "target", "") in source.recording.slots() else None,
        leaves,
    )


def upstream(source: Guide, path: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
    """The gradient that enters an output: the source's, none if it gave that output none, or a seeded one."""
    given = {e.path for e in source.recording.role("upstream", "output_grad") if e.layer == ""}
    if given and path not in given:
        return None
    stored = source.values(Slot("", 0, "upstream", path))
    if stored is not None and stored.shape == shape:
        return tensors.from_array(stored)
    total = source.entries.get(Slot("", 0, "output_grad", path))
    if total is None or total.tensor.shape != shape:
        return draws.upstream(path, shape, dtype.is_complex)
    # A script's own loss made this gradient: it is the total, less what the model's layers added.
    parts = [e for e in source.recording.role("grad") if e.point == total.point]
    values = tensors.from_array(source.store.get(total.tensor))
    if any(e.path != path and e.point == total.point for e in source.recording.outputs() if e.path < path):
        return torch.zeros_like(values)  # the same tensor, returned twice
    return values - sum(tensors.from_array(source.store.get(e.tensor)).to(values.dtype) for e in parts)
