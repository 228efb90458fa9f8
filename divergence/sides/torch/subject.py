"""A model under test: its layers and state, and how a side borrows it without changing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from divergence.numerics import sketch
from divergence.sides.placed import as_declared
from divergence.sides.state import fingerprint
from divergence.sides.torch import attributes, internals
from divergence.sides.torch.attributes import Snapshot
from divergence.sides.torch.pieces import Compiled
from divergence.sides.torch.tensors import (
    from_array,
    is_dense,
    is_float,
    is_readable,
    laid_out,
    layout_of,
    to_array,
    with_layout,
)
from divergence.sides.torch.trees import Batch
from divergence.spec import SideSpec
from divergence.trace.schema import Entry, Store, Stored, state_name


@dataclass(frozen=True)
class Cell:
    """One place that holds a parameter, buffer or plain tensor attribute."""

    layer: str
    path: str
    holder: Any = field(compare=False)  # such as a dict or list
    key: Any = field(compare=False)

    @property
    def name(self) -> str:
        return state_name(self.layer, self.path)

    def get(self) -> torch.Tensor:
        return self.holder[self.key]


class ModelStructure:
    """Where a model's layers and state are. A framework that hides them from torch overrides this."""

    def layers(self, model: nn.Module) -> dict[str, nn.Module]:
        """Layers by name, the model first as "". Each must be run by calling it."""
        return dict(model.named_modules())

    def cells(self, name: str, layer: nn.Module) -> Iterator[Cell]:
        return (Cell(name, *place) for place in attributes.places(layer, torch.Tensor))

    def is_saved(self, layer: nn.Module, cell: Cell) -> bool:
        """Whether a checkpoint holds this state."""
        return internals.is_in_state_dict(layer, cell.path)

    def compiled(self) -> dict[str, Compiled]:
        """The outermost layers that the model's own code has compiled."""
        return {}

    def scope(self, device: torch.device) -> AbstractContextManager[Any]:
        """Entered whenever any of the model's code runs on `device`."""
        return nullcontext()


Placement = dict[Cell, torch.Tensor]


@dataclass
class Subject:
    model: nn.Module
    batch: Batch | None = None
    description: str = ""  # of the model
    batch_description: str = ""
    notes: list[str] = field(default_factory=list)  # every conversion that was made
    targets: Any = None  # labels that came with the batch
    anatomy: ModelStructure = field(default_factory=ModelStructure)
    missing: list[str] = field(default_factory=list)  # the weights that its checkpoint lacks
    batch_is_a_guess: bool = False

    def __post_init__(self) -> None:
        self.layers = self.anatomy.layers(self.model)
        self.own_cells = {name: self.cells_of(name) for name in self.layers}
        self.cells = {cell.name: cell for cells in self.own_cells.values() for cell in cells}
        self.loaded_devices = {name: cell.get().device for name, cell in self.cells.items()}
        self.families: dict[str, list[str]] = {}  # each layer, and those inside it
        for name in self.layers:
            parts = name.split(".")
            for outer in {".".join(parts[:end]) for end in range(len(parts) + 1)}:
                self.families.setdefault(outer, []).append(name)

    def cells_of(self, layer: str) -> list[Cell]:
        """Where a layer holds tensors right now. A pass may add such places."""
        return [cell for cell in self.anatomy.cells(layer, self.layers[layer]) if is_readable(cell.get())]

    def state(self) -> Placement:
        return {cell: cell.get() for layer in self.layers for cell in self.cells_of(layer)}

    @contextmanager
    def borrowed(self, modules: Iterable[nn.Module], cells: Iterable[Cell]) -> Iterator[None]:
        """Undo, at the end, whatever happens to these modules' attributes and these cells."""
        snapshots = [Snapshot(module) for module in modules]
        held = [(own, own.get()) for cell in cells if (own := self.cells.get(cell.name))]
        try:
            yield
        finally:
            for snapshot in snapshots:
                snapshot.restore()
            for cell, tensor in held:
                cell.holder[cell.key] = tensor


def install(placement: Placement, modules: Iterable[nn.Module]) -> None:
    for cell, tensor in placement.items():
        cell.holder[cell.key] = tensor
    for module in modules:
        if isinstance(module, nn.RNNBase):
            internals.refresh_rnn_weights(module)


def convert(placement: Placement, change: Callable[[torch.Tensor], torch.Tensor]) -> Placement:
    """New leaves with changed values. Tied tensors stay tied, and parameters stay parameters."""
    made: dict[int, torch.Tensor] = {}
    for tensor in placement.values():
        if id(tensor) not in made:
            with torch.no_grad():
                new = change(tensor).detach()
            trains = tensor.requires_grad and tensor.is_leaf
            made[id(tensor)] = (
                nn.Parameter(new, trains) if isinstance(tensor, nn.Parameter) else new.requires_grad_(trains)
            )
    return {cell: made[id(tensor)] for cell, tensor in placement.items()}


def with_values(placement: Placement, weights: list[Entry], store: Store) -> Placement:
    """The placement with another side's values, in its own dtypes, devices and strides."""
    stored = {(entry.layer, entry.path): entry.tensor for entry in weights}
    sources = {id(tensor): stored.get((cell.layer, cell.path)) for cell, tensor in placement.items()}

    def change(tensor: torch.Tensor) -> torch.Tensor:
        if (source := sources[id(tensor)]) is None or not is_dense(tensor) or source.shape != tensor.shape:
            return tensor
        return laid_out(from_array(store.get(source)), layout_of(tensor), tensor.dtype, tensor.device)

    return convert(placement, change)


def fingerprints(
    placement: Placement, subject: Subject, known: dict[int, Stored] | None = None
) -> list[Entry]:
    """The state as hashes and sketches. Those in `known`, by the tensor's id, are reused while they hold."""
    done = {} if known is None else known
    for tensor in {id(t): t for t in placement.values()}.values():
        array = to_array(tensor)
        now, before = replace(layout_of(tensor), checksum=sketch.checksum(array)), done.get(id(tensor))
        if before is None or replace(before, sketch=None, sha256=None, fits=None, placed=()) != now:
            done[id(tensor)] = as_declared(with_layout(fingerprint(array), tensor), array)
    return [
        Entry(
            cell.layer,
            0,
            "state",
            cell.path,
            done[id(t)],
            requires_grad=t.requires_grad,
            unsaved=not subject.anatomy.is_saved(subject.layers[cell.layer], cell),
        )
        for cell, t in placement.items()
    ]


def for_pass(placement: Placement) -> Placement:
    """The parameters as they are, and copies of the buffers that a forward pass may update."""
    buffers = {cell: t for cell, t in placement.items() if not isinstance(t, nn.Parameter)}
    return {**placement, **convert(buffers, torch.clone)}


def cast(tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    """Give a floating tensor this dtype; a complex one follows only to float64."""
    if dtype is None or not is_float(tensor) or tensor.element_size() == 1:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex128 if dtype == "float64" else torch.complex64)
    return tensor.to(getattr(torch, dtype))


def onto(tensor: torch.Tensor, side: SideSpec) -> torch.Tensor:
    """The tensor on the side's device, in its dtype and layout. It may share memory with the original."""
    tensor = cast(tensor, side.get("dtype")).to(side.device)
    layout = side.get("layout")
    if layout == "channels_last" and tensor.dim() in (4, 5) and is_dense(tensor) and is_float(tensor):
        return tensor.to(memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d)
    return tensor.contiguous() if layout == "contiguous" and is_dense(tensor) else tensor
