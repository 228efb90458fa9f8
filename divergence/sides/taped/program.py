"""What a framework must provide to be a side. All values cross this seam as plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from divergence.numerics.formats import Array
from divergence.sides.sinks import Guide
from divergence.sides.taped.tape import Tape
from divergence.spec import SideSpec, Switches, Training
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Call, Inner, SideInfo

Value = TypeVar("Value")
Values = dict[Slot, Array]
Batch = Values  # with the roles `batch` and `target`


@dataclass(frozen=True)
class Run:
    """One pass of the whole model."""

    side: SideSpec
    layers: Collection[str]  # those that are watched; the rest count as their callers' code
    weights: Values
    trained: Collection[Slot]  # the weights that get a gradient
    batch: Batch
    step: int = 0
    train: bool = False
    shares_draws: bool = True
    backward: bool = False
    inputs_with_gradients: Collection[str] = ()
    # The gradient for an output, from its path and shape. Without this, the pass ends in a loss.
    upstream: Callable[[str, tuple[int, ...]], Array | None] | None = None
    training: Training | None = None
    lines: Sequence[str] = ()  # Python that changes the model first
    as_shipped: bool = False  # compiled wherever the framework would compile it
    with_added_losses: bool = True  # of Keras; false to run as a trace that holds none was run


@dataclass
class Ran:
    plans: list[Any] = field(default_factory=list)  # for each call, what `Program.replay` needs to know
    written: Values = field(default_factory=dict)  # the state that the pass changed
    gradients: Values = field(default_factory=dict)  # by the slot of their weight


@dataclass(frozen=True)
class Rerun:
    """One call again, with its children's results handed in."""

    side: SideSpec
    key: CallKey
    children: Sequence[CallKey]
    # Its inputs, weights and draws, its children's outputs, and the gradients that reach its own code.
    values: Values
    differentiate: Sequence[Slot]  # those of `values` whose gradients are wanted
    step: int = 0


class Optimizer(Protocol):
    def options(self) -> dict[str, str]: ...

    def step(self, weights: Values, gradients: Values, check: bool) -> tuple[Values, Values]:
        """The new weights and, with `check`, what the same step gives in float64."""


class Program(Protocol):
    """A loaded model. Nothing that is run through it may change the model that the user holds."""

    name: str
    batch_description: str
    notes: list[str]
    layers: list[str]  # the model first, as ""
    weights: Values  # as they were loaded
    trainable: set[Slot]

    def family(self, layer: str) -> set[str]:
        """The layers whose weights a layer's code can reach: itself, and those that it holds."""

    def require(self, side: SideSpec) -> None:
        """Raise an error that says why the side cannot run, if it cannot."""

    def describe(self, side: SideSpec) -> SideInfo: ...

    def batches(self, training: Training | None) -> list[Batch]:
        """Those that the steps go round."""

    def run(self, tape: Tape, run: Run) -> Ran: ...

    def replay(self, plan: Any, rerun: Rerun) -> tuple[Values, Values]:
        """What the call's own code makes going forward, and the gradients, by the slots that they are of."""

    def optimisation_fault(self, run: Run, plain: Guide) -> Inner | None:
        """The first layer whose result is not `plain`'s once the whole model is optimised, if known."""

    def reference(self, side: SideSpec) -> SideSpec:
        """The side that checks this one: the same framework in float64 on the CPU."""

    def switches(self, side: SideSpec, call: Call) -> Switches: ...

    def steadying_switches(self, side: SideSpec) -> Switches: ...

    def optimizer(self, side: SideSpec, training: Training) -> Optimizer: ...


def by_path(values: Mapping[Slot, Value], key: CallKey, role: str) -> dict[str, Value]:
    return {slot.path: array for slot, array in values.items() if (slot.call_key, slot.role) == (key, role)}
