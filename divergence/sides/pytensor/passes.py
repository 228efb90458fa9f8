"""Runs a graph piece by piece, forward and backward, and reports each boundary to a tape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from divergence.numerics.formats import Array
from divergence.sides.pytensor import graph
from divergence.sides.pytensor.graph import Subgraph, Variable
from divergence.sides.taped.program import Ran, Run
from divergence.sides.taped.tape import Tape
from divergence.terms import Role, Slot
from divergence.trace.schema import UNLISTED, Call, state_name

OnGradient = Callable[[Array], Array | None]


@dataclass(frozen=True)
class SubgraphCall:
    """One call: its piece, and the slots of that piece's operands and results."""

    piece: Subgraph
    operands: list[Slot]
    results: list[Slot]
    handed_on: dict[Slot, Slot] = field(default_factory=dict)  # its children's inputs, and what each one is


@dataclass
class GraphLayout:
    """A graph as layers. The model's own code is what lies between the named variables and its outputs."""

    inputs: dict[Variable, str]  # with their paths
    weights: dict[Variable, Slot]
    layers: dict[str, Subgraph]  # in the order in which they run
    root: Subgraph
    output_paths: list[str]


@dataclass
class _Done:
    """What a call's backward pass needs."""

    piece: Subgraph
    operands: list[np.ndarray] = field(default_factory=list)
    on_operands: list[OnGradient | None] = field(default_factory=list)
    on_results: list[OnGradient] = field(default_factory=list)


def gradients_of(
    piece: Subgraph, backend: str, wide: bool, operands: list[np.ndarray], seeds: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """By the operands' positions, from the gradients of some results by theirs."""
    if not seeds or not any(map(graph.is_float, piece.operands)):
        return {}
    positions, function = graph.backward(piece, backend, wide, tuple(seeds))
    return dict(zip(positions, function(*operands, *seeds.values())))


class PyTensorPass:
    def __init__(self, layout: GraphLayout, tape: Tape, run: Run, backend: str) -> None:
        self._layout, self._tape, self._run, self._backend = layout, tape, run, backend
        self._wide = run.side.get("dtype") == "float64"
        self._values = {variable: run.weights[slot] for variable, slot in layout.weights.items()}
        self._places: dict[Variable, int] = {}  # of the entries that hold them
        self._sums: dict[Variable, np.ndarray] = {}  # of the gradients so far
        self._outputs: list[np.ndarray] = []
        self._ran = Ran()

    def execute(self) -> Ran:
        layout, tape = self._layout, self._tape
        self._ran.plans = [None] * (1 + len(layout.layers))
        tape.begin(self._call("", layout.root))
        on_inputs = {}
        for variable, path in layout.inputs.items():
            given = self._run.batch[Slot("", 0, "batch", path)]
            self._values[variable] = (
                given.cast("float64") if self._wide and graph.is_float(variable) else given
            )
            on_inputs[variable] = self._cross("input", path, variable, self._values[variable], keep=True)[1]
        done = [self._layer(name, piece) for name, piece in layout.layers.items()]
        root = self._root()
        tape.end()
        if self._run.backward:
            self._backward(root, done, on_inputs)
        return self._ran

    def _call(self, name: str, piece: Subgraph) -> Call:
        weights = (self._layout.weights[v] for v in piece.operands if v in self._layout.weights)
        kind = type(piece.results[0].owner.op).__name__ if name else "graph"
        ops = piece.ops()
        uses = [state_name(slot.layer, slot.path) for slot in weights]
        return Call(name, 0, kind, ops=[*ops, UNLISTED] if ops else [], uses=uses)

    def _cross(
        self, role: Role, path: str, variable: Variable, array: Array, keep: bool = False
    ) -> tuple[np.ndarray, OnGradient]:
        """With `keep`, these become the variable's values for whatever follows."""
        has_gradient = self._run.backward and graph.is_float(variable)
        place, replacement, on_gradient = self._tape.cross(
            role, path, array, self._places.get(variable), has_gradient
        )
        if keep:
            self._values[variable], self._places[variable] = replacement or array, place
        return (replacement or array).data, on_gradient

    def _layer(self, name: str, piece: Subgraph) -> _Done:
        tape, done, slots = self._tape, _Done(piece), []
        tape.begin(self._call(name, piece))
        for position, variable in enumerate(piece.operands):
            slots.append(self._layout.weights.get(variable) or Slot(name, 0, "input", str(position)))
            if variable in self._layout.weights:
                array, on_gradient = self._values[variable].data, tape.weight(slots[-1])
            else:
                array, on_gradient = self._cross("input", str(position), variable, self._values[variable])
            done.operands.append(array)
            done.on_operands.append(on_gradient)
        self._ran.plans[tape.stack[-1]] = SubgraphCall(piece, slots, [Slot(name, 0, "output", "")])
        tape.failed = name
        (result,) = graph.forward(piece, self._backend, self._wide)(*done.operands)
        tape.failed = None
        done.on_results.append(self._cross("output", "", piece.results[0], Array.of(result), keep=True)[1])
        tape.end()
        return done

    def _root(self) -> _Done:
        layout, piece = self._layout, self._layout.root
        made = {each.results[0]: Slot(name, 0, "output", "") for name, each in layout.layers.items()}
        slots = {
            **made,
            **layout.weights,
            **{v: Slot("", 0, "input", path) for v, path in layout.inputs.items()},
        }
        results = [Slot("", 0, "output", path) for path in layout.output_paths]
        handed_on = {
            Slot(name, 0, "input", str(position)): slots[variable]
            for name, each in layout.layers.items()
            for position, variable in enumerate(each.operands)
            if variable not in layout.weights
        }
        self._ran.plans[0] = SubgraphCall(
            piece, [slots[variable] for variable in piece.operands], results, handed_on
        )
        done = _Done(piece, [self._values[variable].data for variable in piece.operands])
        done.on_operands = [
            self._tape.weight(slots[v]) if v in layout.weights else None for v in piece.operands
        ]
        arrays = graph.forward(piece, self._backend, self._wide)(*done.operands)
        for path, variable, array in zip(layout.output_paths, piece.results, arrays):
            done.on_results.append(self._cross("output", path, variable, Array.of(array))[1])
        self._outputs = arrays
        return done

    def _backward(self, root: _Done, layers: list[_Done], on_inputs: dict[Variable, OnGradient]) -> None:
        run, tape, seeds = self._run, self._tape, {}
        assert run.upstream is not None
        for position, (path, array) in enumerate(zip(self._layout.output_paths, self._outputs)):
            if graph.is_float(root.piece.results[position]) and (given := run.upstream(path, array.shape)):
                tape.upstream(path, given.cast(array.dtype.name))
                seeds[position] = given.cast(array.dtype.name).data
        tape.recording.backward = bool(seeds)
        self._through(root, seeds)
        for done in reversed(layers):
            total = self._sums.get(done.piece.results[0])
            self._through(done, {} if total is None else {0: total})
        for variable, on_gradient in on_inputs.items():
            if variable in self._sums:
                on_gradient(Array.of(self._sums[variable]))
        for variable, slot in self._layout.weights.items():
            if variable in self._sums:
                tape.weight_total(slot, Array.of(self._sums[variable]))

    def _through(self, done: _Done, seeds: dict[int, np.ndarray]) -> None:
        seeds = {position: _passed(done.on_results[position], seed) for position, seed in seeds.items()}
        for position, gradient in gradients_of(
            done.piece, self._backend, self._wide, done.operands, seeds
        ).items():
            variable, on_gradient = done.piece.operands[position], done.on_operands[position]
            gradient = _passed(on_gradient, gradient) if on_gradient else gradient
            self._sums[variable] = (
                np.asarray(self._sums[variable] + gradient) if variable in self._sums else gradient
            )


def _passed(on_gradient: OnGradient, gradient: np.ndarray) -> np.ndarray:
    return (on_gradient(Array.of(gradient)) or Array.of(gradient)).data
