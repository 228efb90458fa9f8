"""What one pass of a model leaves behind. Field names are part of the file format."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from divergence.numerics.formats import Array
from divergence.numerics.layouts import Layout
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.numerics.padding import Padding
from divergence.numerics.pattern import Pattern
from divergence.numerics.shards import Shard
from divergence.terms import OUTSIDE, OWN_WORK, PHASE_OF, CallKey, Phase, Role, Slot
from divergence.trace.codec import stored_as
from divergence.trace.generation import Generation

FORMAT = "divergence"
VERSION = 3

COMPILED = "compiled"  # in `Call.ops`, stands for all that a compiled, scripted or quantised layer ran
NESTED = "to_padded_tensor"  # in `Call.ops`, the sign of an encoder that packed its batch
READS_NUMBER = "_local_scalar_dense"  # in `Call.ops`, the sign of `.item()` or `float(tensor)`
UNLISTED = "unlisted"  # in `Call.ops`, stands for code whose ops cannot be seen, so it may hold any kink
COLLECTIVE = "collective"  # stands in `Call.ops` for any op of torch.distributed
OWN_KERNEL = "a kernel of its own"  # in `Call.ops`: it filled a tensor with no op, as Triton does
OF_THE_LOSS: Phase = "optimizer"  # the `phase` of the model's own `Diagnosis` of the loss that follows it
DUMP = "dump"  # the `spec` of a side that is only some tensors which another runtime saved
# Optimizer options with no say in the result.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


class Key(NamedTuple):
    """A recording's place in a file."""

    side: int = 0
    rank: int = 0
    run: int = 0
    step: int = 0
    guided: bool = False
    part: int = 0  # a script may call its models several times in one step

    def __str__(self) -> str:
        kind = "guided" if self.guided else "free"
        part = f"part{self.part}/" if self.part else ""
        return f"side{self.side}/rank{self.rank}/run{self.run}/step{self.step}/{part}{kind}"


@dataclass(frozen=True)
class Measured:
    """Stands in for the values of a tensor that was measured as it passed. It is never written to a file."""

    against: str  # the checksum of the other side's tensor
    difference: Difference


@dataclass(frozen=True)
class Stored:
    """A tensor kept in full (`ref`), as a sketch, or as its checksum alone. Aliases share a `ref`."""

    dtype: str
    shape: tuple[int, ...]
    checksum: str = ""
    strides: tuple[int, ...] | None = None  # in elements; None when contiguous
    offset: int = 0
    ref: str | None = None
    sketch: str | None = None
    bulk: str | None = None  # a second sketch, without the masks or sentinels that tower over the rest
    unpadded: str | None = None  # one with zeros at the padded positions
    sha256: str | None = None
    fits: str | None = None  # a narrower format that holds every value
    shard: Shard | None = None  # for one rank's piece of a DTensor, which all the other fields describe
    placed: tuple[
        tuple[str, str], ...
    ] = ()  # by each place that it may have, its share of the whole's sketch
    measured: Measured | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Store(Protocol):
    """Where a running model puts and finds tensors, in this process or through a pipe."""

    def put(self, array: Array, role: Role) -> Stored: ...

    def get(self, stored: Stored) -> Array: ...


@dataclass(frozen=True)
class Check:
    """One result of a layer against the same layer in float64."""

    error: Difference
    limit: Limit
    applied: float = 1.0  # of an update: the share of float64's step that the weights' dtype took

    @property
    def failed(self) -> bool:
        return not self.limit.admits(self.error)


@dataclass
class Entry:
    layer: str
    call: int
    role: Role
    path: str
    tensor: Stored
    owner: int = -1  # the position in `calls` of the call whose own code made it
    alias_of: int | None = stored_as("same")  # the position of an earlier entry that holds this very tensor
    point: int | None = None  # entries with one point share one gradient
    own_error: Difference | None = stored_as("own")  # guided recordings: against the leading side
    partner: int | None = None  # with two models: the position in the first one's entries of the same tensor
    layout: Layout | None = None  # from that partner to this tensor, if their elements are in other orders
    check: Check | None = None
    control: Limit | None = None  # how far rounding noise in the whole pass moved it
    unsaved: bool = False  # state that a state_dict leaves out
    same_values: bool = False  # written state that was only moved, cast or computed again
    requires_grad: bool = False  # a tensor of the batch or the state that asks for a gradient

    @property
    def slot(self) -> Slot:
        return Slot(self.layer, self.call, self.role, self.path)

    @property
    def phase(self) -> Phase:
        return PHASE_OF[self.role]

    @property
    def is_own_work(self) -> bool:
        """Whether this is new work by the call `owner`, rather than a value handed on."""
        return self.role in OWN_WORK and self.alias_of is None and self.owner >= 0


@dataclass(frozen=True)
class Op:
    """An ATen op that misbehaved inside a layer."""

    name: str
    phase: Phase
    overload: str = ""  # as under torch.ops.aten: "add_.Tensor"
    # By parameter name: a JSON value, a list of them, {"tensor": position in `operands`},
    # {"float": "inf"}, or {"torch": "float32"} for a dtype, layout, memory format or device.
    arguments: dict[str, Any] = field(default_factory=dict)
    operands: tuple[Stored, ...] = ()
    source: str | None = None
    after: int = 0  # child calls that ended before it ran (before its forward op, for backward)
    error: Difference | None = None  # against float64, or against itself when `varies`
    limit: Limit | None = None
    shortened: str | None = None  # the shorter format that reproduces the error
    accumulator: str | None = None  # the narrow dtype in which it sums
    inexact: bool = False  # its error is rounding, which its algorithm magnifies
    merged: str | None = None  # the dtype in which its operand's distinct whole numbers became equal
    independent: bool = False  # its reference shared no kernel with it
    overlap: tuple[int, int] | None = None  # the operand that it writes, and one that it reads in that memory
    overflow: bool = False
    varies: bool = False

    def with_operands(self, change: Callable[[Stored], Stored]) -> Op:
        return replace(self, operands=tuple(map(change, self.operands)))


@dataclass(frozen=True)
class Experiment:
    """A layer run again on the same inputs with one setting changed."""

    switch: str  # as in a side: "tf32=off"
    side: int = 0
    error: float | None = None  # what remains; None if it could not run
    fixed: bool = False
    note: str = ""


@dataclass(frozen=True)
class Graph:
    """One call's ATen ops. A step's tensors are {"tensor": n} in `inputs`, or {"step": n, "result": i}."""

    inputs: tuple[Stored, ...]
    steps: tuple[Op, ...]
    results: tuple[tuple[int, int], ...]  # each a step, and a position in its results or -1
    differentiated: tuple[int, ...] = ()  # the inputs that had a gradient

    def with_operands(self, change: Callable[[Stored], Stored]) -> Graph:
        return replace(self, inputs=tuple(map(change, self.inputs)))


@dataclass(frozen=True)
class Inner:
    """A call inside a compiled or optimised one, which is wrong by itself."""

    layer: str
    call: int
    type: str
    source: str | None
    tensor: str  # the wrong one, in words
    error: Difference
    limit: Limit
    pattern: Pattern | None = None
    stage: str | None = None  # of the compiler, that brings it. None if it is wrong uncompiled too
    phase: Phase | None = None  # if it is not that of the call around it
    graph: Graph | None = None
    ops: tuple[Op, ...] = ()  # those that are wrong uncompiled
    experiments: tuple[Experiment, ...] = ()

    def with_operands(self, change: Callable[[Stored], Stored]) -> Inner:
        graph = self.graph and self.graph.with_operands(change)
        return replace(self, graph=graph, ops=tuple(op.with_operands(change) for op in self.ops))


@dataclass(frozen=True)
class Quantisation:
    scheme: str  # torch.ao's "dynamic" or "static", "torchao", "onnx" or "static onnx"
    format: str  # of its weights: "int8"
    weight_bits: int  # those of an even grid that loses as much
    input_bits: int | None = None
    layer: str | None = None  # in an ONNX file: the name of the node that was quantised


ON_QUANTISED_TENSORS = Quantisation("static tensors", "int8", 8, 7)  # plain code that takes or makes them


@dataclass(frozen=True)
class Diagnosis:
    """What a side found out about its own misbehaving layer, in one pass."""

    phase: Phase
    ops: tuple[Op, ...] = ()
    suspect: Op | None = None  # where no op is wrong by itself, the fused or only op that ran
    experiments: tuple[Experiment, ...] = ()
    spread: float = 0.0  # relative error between reruns on the same inputs
    reproduced: bool = True  # a rerun gave the recorded result
    tf32: bool = False  # TF32 is part of the error; `ops` and the other experiments ran with it off
    inner: tuple[Inner, ...] = ()  # of a compiled call
    opaque: bool = False  # its ops cannot be reached, so none could be named
    shortened: str | None = None  # the format whose mantissa, in its products, reproduces its own kernel
    pattern: Pattern | None = None  # in a trace: where the result differs from float64

    def with_operands(self, change: Callable[[Stored], Stored]) -> Diagnosis:
        suspect = self.suspect and self.suspect.with_operands(change)
        ops = tuple(op.with_operands(change) for op in self.ops)
        inner = tuple(each.with_operands(change) for each in self.inner)
        return replace(self, ops=ops, suspect=suspect, inner=inner)


@dataclass
class Call:
    layer: str
    call: int
    type: str
    parent: int = -1
    start: int = 0  # its entries are entries[start:stop], its children's included
    stop: int = 0
    training: bool = False
    builtin: bool = False  # a class of torch.nn
    arguments: dict[str, str] = field(default_factory=dict)  # attributes and plain call arguments
    signature: tuple[str, ...] = ()  # of the model itself: the names of its parameters, in order
    ops: list[str] = field(default_factory=list)  # the distinct ATen ops of its own forward code
    uses: list[str] = field(default_factory=list)  # the state that its own code read
    dtype: str | None = None  # the coarsest that its inputs, outputs, state or autocast promise
    inner: str | None = None  # the coarsest that its own ops produced
    under_autocast: bool = False  # as its own ops produced that
    source: str | None = None
    quantisation: Quantisation | None = None
    checked: bool = False  # its results carry float64 checks
    gain: float | None = None  # format 1, in place of controls: how much it magnifies a small error
    diagnoses: list[Diagnosis] = field(default_factory=list)

    @property
    def key(self) -> CallKey:
        return CallKey(self.layer, self.call)


@dataclass(frozen=True)
class Unchecked:
    """Something that was not compared. If it is `essential`, agreement cannot be claimed."""

    what: str
    reason: str
    essential: bool = False


@dataclass(frozen=True)
class Clipping:
    by: str  # "norm" or "value"
    threshold: float
    reached: bool
    norm: float | None = None  # of all the gradients, as the script worked it out


@dataclass(frozen=True)
class Grid:
    """A rank's place among those that share out the batch, and among those that share out the model."""

    data_size: int = 1
    data_place: int = 0
    model_size: int = 1
    model_place: int = 0


@dataclass
class Recording:
    """One step on one side. Entries are in the order in which they came about."""

    calls: list[Call] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    structure: Any = None  # the batch as JSON, with its tensors as paths of `batch` entries
    backward: bool = False
    loss: float | None = None
    control_loss: float | None = None  # that of the rounding control
    optimizer: dict[str, str] = field(default_factory=dict)
    used_indices: list[int] = field(default_factory=list)  # `index` entries that the model went on to use
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    model: str = ""  # in a script: the class of the model that was called, or that holds what was called
    prefix: str = ""  # the name there of what was called
    script_line: str | None = None  # the user's own line that made the call
    ends_in_loss: bool = False  # the last call that its backward pass went through
    loss_options: dict[str, str] = field(default_factory=dict)
    computed: dict[str, Stored] = field(
        default_factory=dict
    )  # sketches of what the script made of the outputs
    loss_scale: float | None = None
    clipping: Clipping | None = None
    padding: Padding | None = None  # by the first attention mask that a layer was given
    dropout: dict[str, float] | None = None  # the rates that were set to zero for the comparison, by name
    unwatched: float = 0.0  # how far its results are from those of the same pass with nothing attached
    optimised: Inner | None = None  # the node that is wrong only when the whole graph is optimised
    holds_state: bool = False  # also written state and results that are no tensors, which format 1 lacks
    grid: Grid | None = None  # in a torch script
    is_sharded: bool = False  # it has DTensors, so no layer of it can run again by itself
    # In a script: each parameter's `.grad`, after any accumulation and reduction, and before any clipping.
    step_gradients: list[Entry] = field(default_factory=list)
    gradients_are_final: bool = False  # otherwise the script may have gone on to reduce them

    def named(self, layer: str) -> str:
        """A layer's name in the whole model."""
        if self.prefix and layer.startswith(OUTSIDE):
            return layer.removeprefix(OUTSIDE)
        return ".".join(filter(None, [self.prefix, layer]))

    def slots(self) -> dict[Slot, Entry]:
        return {entry.slot: entry for entry in self.entries}

    def first_of(self, entry: Entry) -> Entry:
        """The entry that first held this tensor. That one has the measurements."""
        return entry if entry.alias_of is None else self.entries[entry.alias_of]

    def role(self, *roles: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles]

    @property
    def inputs_with_gradients(self) -> set[str]:
        return {e.path for e in self.role("input") if (e.layer, e.call) == ("", 0) and e.point is not None}

    def results(self) -> list[Entry]:
        """What the step as a whole comes to. The rest is how it got there."""
        return [entry for entry in self.entries if is_result(entry.slot) and not entry.same_values]

    def as_shipped(self) -> Recording:
        """With the results of the pass that had nothing attached, where those differ."""
        roles: dict[Role, Role] = {"plain_output": "output", "plain_grad": "param_grad"}
        plain = {e.slot.with_role(roles[e.role]): e.tensor for e in self.role(*roles)}
        if not plain:
            return self
        return replace(
            self, entries=[replace(e, tensor=plain[e.slot]) if e.slot in plain else e for e in self.entries]
        )

    def outputs(self) -> list[Entry]:
        """What the model returned."""
        return [e for e in self.role("output") if e.layer == "" and e.call == 0 and not e.slot.is_effect]


def is_result(slot: Slot) -> bool:
    """The model's outputs and their gradients, its inputs' and parameters' gradients, and its state."""
    if slot.role in ("output", "output_grad", "input_grad") and slot.call_key == ("", 0):
        return slot.role == "output" or not slot.is_effect
    if slot.role == "output":
        return slot.is_written_state
    return slot.role in ("param_grad", "state", "update", "inference_output")


def flat_structure(positional: int, named: Iterable[str] = ()) -> dict[str, Any]:
    """`Recording.structure` for a batch in which every argument is one tensor."""
    tensor = {"tensor": None}
    return {"tuple": [{"tuple": [tensor] * positional}, {"dict": dict.fromkeys(named, tensor)}]}


def state_name(layer: str, path: str) -> str:
    return f"{layer}.{path}" if layer else path


@dataclass(frozen=True)
class SideInfo:
    spec: str
    environment: dict[str, str] = field(default_factory=dict)  # versions and hardware
    settings: dict[str, str] = field(default_factory=dict)  # numeric settings in effect
    dtype: str | None = None  # the coarsest that the side computes in
    forward_only: str | None = None  # what it is, if that has no backward pass
    launch: str | None = None  # a random word that the ranks of one launch share
    # The settings of its models, and of a script's tokenizers, processors and schedulers, by what holds them.
    configuration: dict[str, dict[str, str]] = field(default_factory=dict)
    trace: str | None = None  # in a result: the name of the file that this side was read from
    model: str | None = None  # in a result of two models: this side's, in words

    @property
    def backend(self) -> str | None:
        """That of Keras or PyTensor. None for a torch model."""
        return self.settings.get("backend")

    @property
    def is_compiled(self) -> bool:
        """By torch.compile, in whole or in part."""
        return not self.backend and self.settings.get("compile", "off") != "off"

    @property
    def has_tf32(self) -> bool:
        return self.settings.get("tf32", "off") != "off"

    @property
    def noise_dtype(self) -> str | None:
        """The coarsest arithmetic that the side may show. `traits.noise_dtype` has that of given calls."""
        return "tf32" if self.has_tf32 and self.dtype == "float32" else self.dtype


@dataclass
class Header:
    """What a file holds, and how it was made."""

    command: str  # compare, record, run, diff, repeat or check
    model: str = ""
    batch: str = ""
    command_line: str = ""
    sides: list[SideInfo] = field(default_factory=list)
    train: bool | None = False
    backward: bool = True
    training: dict[str, Any] | None = None
    layers: tuple[str, ...] = ()
    depth: int | None = None
    rank: int = 0
    world_size: int = 1
    job: str | None = None  # a digest of the launcher's id and port
    method: str | None = None
    no_dropout: bool = False
    generate: int | None = None
    generations: list[Generation] = field(default_factory=list)  # of one side's trace
    resumed: bool = False  # a script whose optimizer had stepped before
    follows: bool = False  # a script, recorded by layer for as many calls as the default allows
    summaries: int = 0  # how many steps of a script have a summary
    training_from: int | None = None  # the step at which a script's training began
    gaps: list[Unchecked] = field(default_factory=list)  # what was not recorded of a script
    notes: list[str] = field(default_factory=list)


def is_fused(op: str) -> bool:
    """Whether an ATen op is a whole attention or recurrent layer, which other back ends spell out."""
    return any(word in op for word in ("attention", "transformer", "rnn", "lstm", "gru"))


def is_jump(op: str) -> bool:
    """Whether an op's result can jump when its input moves by one bit."""
    pattern = (
        r"sg?i?gn|round|floor\w*|ceil|trunc|frac|fmod|remainder|[gl][te]|bucketize|searchsorted|threshold"
    )
    return bool(re.fullmatch(pattern, op.rstrip("_")))


def is_kink(op: str) -> bool:
    """Whether its result or its gradient can."""
    pattern = r"\w*relu\w*|hard\w+|clamp\w*|a?m(ax|in)\w*|\w*max_pool\w*|abs|where"
    pattern += r"|grid_sampler\w*|\w*(rnn|transformer)\w*"
    return op == UNLISTED or is_jump(op) or bool(re.fullmatch(pattern, op.rstrip("_")))
