"""Cuts a graph at its named variables, and compiles each piece for a linker and a dtype."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import get_mode
from pytensor.gradient import DisconnectedType, NullType
from pytensor.graph import ancestors, clone_replace
from pytensor.graph.basic import Constant
from pytensor.tensor import TensorType

from divergence.errors import DivergenceError
from divergence.numerics.formats import DTYPES, format_of
from divergence.sides.pytensor import widening

Variable = Any
Function = Callable[..., list[np.ndarray]]
_MODES = {"python": ("py", "FAST_RUN"), "c": ("cvm", "FAST_RUN"), "numba": ("numba", "NUMBA")}


def default_backend() -> str:
    linker = get_mode(None).linker
    if "Numba" in type(linker).__name__:
        return "numba"
    return (
        "c" if pytensor.config.cxx and getattr(linker, "c_thunks", "C" in type(linker).__name__) else "python"
    )


def is_array(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and variable.dtype in DTYPES


def is_float(variable: Variable) -> bool:
    return is_array(variable) and bool(format_of(variable.dtype)) and "complex" not in variable.dtype


def in_order(outputs: Sequence[Variable], ends: Collection[Variable] = ()) -> list[Variable]:
    """What the outputs are made of, each after its own operands, going back no further than `ends`."""
    done: dict[Variable, None] = {}
    stack = [(output, False) for output in reversed(outputs)]
    while stack:
        variable, is_ready = stack.pop()
        if is_ready or variable.owner is None or variable in ends:
            done.setdefault(variable)
        elif variable not in done:
            stack += [(variable, True), *((operand, False) for operand in reversed(variable.owner.inputs))]
    return list(done)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The graph from some operands to some results. Its weights are among its operands."""

    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]

    @classmethod
    def between(cls, cuts: Sequence[Variable], results: Sequence[Variable]) -> Subgraph:
        ends = set(cuts)
        reached = (v for v in in_order(results, ends) if v in ends or v.owner is None)
        return cls(tuple(v for v in reached if is_array(v) and not isinstance(v, Constant)), tuple(results))

    def ops(self) -> list[str]:
        made = (
            v.owner.op for v in ancestors(self.results, self.operands) if v.owner and v not in self.operands
        )
        return list(dict.fromkeys(type(getattr(op, "scalar_op", op)).__name__.lower() for op in made))


def _on_new_inputs(piece: Subgraph, wide: bool) -> tuple[list[Variable], list[Variable]]:
    inputs = {v: widening.wide_input(v) if wide else v.type() for v in piece.operands}
    if not wide:
        return list(inputs.values()), clone_replace(list(piece.results), inputs)
    with pytensor.config.change_flags(floatX="float64"):
        return list(inputs.values()), widening.widened(piece.results, inputs)


def _compiled(inputs: list[Variable], results: list[Variable], backend: str) -> Function:
    linker, base = _MODES[backend]
    if backend == "c" and not pytensor.config.cxx:
        raise DivergenceError("backend=c needs a C++ compiler, and PyTensor found none. Install g++.")
    mode = get_mode(base)
    if backend != "numba":
        mode = pytensor.Mode(linker, "fast_run")
    if backend == "python":
        mode = mode.excluding("cxx_only")
    # Without updates, every call draws the same random numbers, on every side.
    function = pytensor.function(inputs, results, mode, on_unused_input="ignore", no_default_updates=True)
    return lambda *values: [np.array(result) for result in function(*values)]


@cache
def forward(piece: Subgraph, backend: str, wide: bool) -> Function:
    """From the operands to the results. `wide` is in float64."""
    return _compiled(*_on_new_inputs(piece, wide), backend)


@cache
def backward(
    piece: Subgraph, backend: str, wide: bool, seeded: tuple[int, ...]
) -> tuple[list[int], Function]:
    """The operands that have a gradient, and a function of the operands and the `seeded` gradients."""
    inputs, results = _on_new_inputs(piece, wide)
    seeds = [
        results[position].type.clone(dtype="float64" if wide else results[position].dtype)()
        for position in seeded
    ]
    # Not as known gradients, which would hide what one result adds to another that it is made of.
    cost = sum((results[position] * seed).sum() for position, seed in zip(seeded, seeds))
    floats = [position for position, given in enumerate(inputs) if is_float(given)]
    gradients = pytensor.grad(
        cost,
        [inputs[position] for position in floats],
        disconnected_inputs="ignore",
        return_disconnected="disconnected",
        null_gradients="return",
    )
    found = {
        n: g.astype(inputs[n].dtype)
        for n, g in zip(floats, gradients)
        if not isinstance(g.type, DisconnectedType | NullType)
    }
    return list(found), _compiled(inputs + seeds, list(found.values()), backend)
