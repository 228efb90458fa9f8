"""What is kept of every step of a script, to its end. Field names are part of the file format.

A tensor is a `Stored` with the sketch of numerics/summary.py, and with its `word_sum` as the checksum.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from divergence.numerics import sketch, summary
from divergence.numerics.formats import DTYPES
from divergence.trace.generation import Generation
from divergence.trace.schema import Clipping, Grid, Stored

STEPS_IN_A_CHUNK = 256
BACKWARD = "backward"  # as the name of a loss: the number from which a backward pass began


@dataclass
class CallSummary:
    model: str
    prefix: str = ""  # the name there of what was called
    with_gradients: bool = False
    by_layer: bool = False  # it has a recording too
    training: bool = False
    # Whether each layer with dropout or statistics is in train mode. In a file, None is "as before".
    modes: dict[str, bool] | None = None
    dtype: str | None = None  # that of autocast, if it is on
    continues: bool = False  # its tokens are those of the call before, and one more
    inputs: dict[str, Stored] = field(default_factory=dict)
    outputs: dict[str, Stored] = field(default_factory=dict)
    gradients: dict[str, Stored] = field(
        default_factory=dict
    )  # that followed it, and that no optimizer takes
    fed_back: tuple[str, ...] = ()  # the inputs that are one of this side's latest outputs, or its argmax
    script_line: str | None = None  # the user's own line that made it. In a file, None is "as before"
    weights_moved: float = 0.0  # since the call or optimizer step before, as a share of their norm
    rows: int = 0  # the first axis of its first input
    # The tensors with that many rows again, flat and without padding, in sketches that add up over calls.
    inputs_by_row: dict[str, Stored] = field(default_factory=dict)
    outputs_by_row: dict[str, Stored] = field(default_factory=dict)


@dataclass
class LossSummary:
    name: str  # the function's
    with_gradients: bool = False
    by_layer: bool = False
    options: dict[str, str] = field(default_factory=dict)
    targets: dict[str, Stored] = field(default_factory=dict)
    value: float | None = None
    labels: dict[str, list[int]] = field(default_factory=dict)  # of the first evaluation: its first targets
    fed_back: tuple[str, ...] = ()  # as for a call's inputs


@dataclass
class UpdateSummary:
    """One optimizer step. A shard counts as often as there are shards, so the ranks' mean is the whole."""

    model: str
    options: dict[str, str] = field(default_factory=dict)
    loss_scale: float | None = None
    clipping: Clipping | None = None
    stale_gradients: bool | None = None  # they were not cleared since the step before
    state_changed: bool | None = None  # the optimizer's state is not what the step before left
    gradients: Stored | None = None  # all together
    names: tuple[str, ...] | None = None  # of the weights that have `norms`. In a file, None is "as before"
    norms: str = ""  # of each one's gradient
    weights_before: Stored | None = None  # only at its first step
    weights: Stored | None = None
    buffers: Stored | None = None


@dataclass
class StepSummary:
    step: int
    trains: bool = False  # the script had an optimizer by then. If it gets one later, this precedes its steps
    grid: Grid | None = None
    calls: list[CallSummary] = field(default_factory=list)
    losses: list[LossSummary] = field(default_factory=list)
    updates: list[UpdateSummary] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)  # with their options, and no scores


class Repeats:
    """Leaves out the long lists of names that repeat from step to step, or puts them back."""

    def __init__(self) -> None:
        self._modes: dict[tuple[str, str], dict[str, bool] | None] = {}
        self._names: dict[tuple[str, int], tuple[str, ...] | None] = {}
        self._line: str | None = None

    def leave_out(self, step: StepSummary) -> None:
        for call in step.calls:
            before, self._modes[call.model, call.prefix] = (
                self._modes.get((call.model, call.prefix)),
                call.modes,
            )
            call.modes = None if call.modes == before else call.modes
            line, self._line = self._line, call.script_line
            call.script_line = None if call.script_line == line else call.script_line
        for number, update in enumerate(step.updates):
            names, self._names[update.model, number] = self._names.get((update.model, number)), update.names
            update.names = None if update.names == names else update.names

    def put_back(self, step: StepSummary) -> None:
        for call in step.calls:
            if call.modes is None:
                call.modes = self._modes.get((call.model, call.prefix), {})
            self._modes[call.model, call.prefix] = call.modes
            self._line = call.script_line = call.script_line or self._line
        for number, update in enumerate(step.updates):
            if update.names is None:
                update.names = self._names.get((update.model, number), ())
            self._names[update.model, number] = update.names


def as_numbered(steps: Iterable[StepSummary], training_from: int | None) -> Iterator[StepSummary]:
    """What came before a training belongs to its first step, as in the recordings."""
    early = StepSummary(training_from or 0, trains=True)
    for step in steps:
        if training_from is not None and not step.trains:
            early.calls, early.losses = early.calls + step.calls, early.losses + step.losses
            continue
        if early.calls and step.step == early.step:
            step.calls, step.losses = early.calls + step.calls, early.losses + step.losses
        elif early.calls:
            yield early
        early = StepSummary(0)
        yield step
    if early.calls:
        yield early


def validate(step: StepSummary) -> None:
    """Raises ValueError for anything that later code could not read."""
    tensors = [t for call in step.calls for t in (*call.inputs.values(), *call.outputs.values())]
    tensors += [t for call in step.calls for t in call.gradients.values()]
    tensors += [t for c in step.calls for t in (*c.inputs_by_row.values(), *c.outputs_by_row.values())]
    tensors += [t for loss in step.losses for t in loss.targets.values()]
    for update in step.updates:
        tensors += filter(None, [update.gradients, update.weights_before, update.weights, update.buffers])
        if len(summary.unpack_norms(update.norms)) != len(update.names or ()):
            raise ValueError("a summary has other norms than names")
    for tensor in tensors:
        int(tensor.checksum or "0", 16)
        if (
            tensor.dtype not in DTYPES
            or len(sketch.unpack(tensor.dtype, tensor.sketch or "").projections) != sketch.SIZE
        ):
            raise ValueError("a summary has no sketch")
