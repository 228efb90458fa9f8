"""Builds a graph again in float64, with the graphs that its ops hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytensor import scalar
from pytensor.compile import builders
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType, constant
from pytensor.tensor.basic import AllocEmpty, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from divergence.errors import DivergenceError, summary

Variable = Any
_NARROW = ("float16", "float32")


def _is_narrow(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and variable.dtype in _NARROW


def wide_input(variable: Variable) -> Variable:
    return (variable.type.clone(dtype="float64") if _is_narrow(variable) else variable.type)()


def widened(results: Sequence[Variable], inputs: Mapping[Variable, Variable]) -> list[Variable]:
    """The results, made from the new `inputs` that stand for old variables."""
    made = dict(inputs)

    def new(variable: Variable) -> Variable:
        if variable not in made and isinstance(variable, Constant) and _is_narrow(variable):
            made[variable] = constant(variable.data.astype("float64"))
        return made.get(variable, variable)

    for node in toposort(results, blockers=list(inputs)):
        try:
            outputs = _applied(node.op, [new(operand) for operand in node.inputs])
        except (TypeError, ValueError, NotImplementedError) as error:
            raise DivergenceError(
                f"{node.op} cannot be built in float64 ({summary(error)}). Compare without dtype=float64."
            ) from error
        for old, output in zip(node.outputs, outputs):
            made.setdefault(old, output)
    return [new(result) for result in results]


def _applied(op: Any, operands: list[Variable]) -> list[Variable]:
    if isinstance(op, builders.SymbolicOp):  # it makes its graph for what it is called on
        return op(*operands, return_list=True)
    if isinstance(op, Scan):
        operands = [operand.astype("float64") if _is_narrow(operand) else operand for operand in operands]
    return _wide_op(op).make_node(*operands).outputs


def _wide_op(op: Any) -> Any:
    """Most ops take their dtype from their operands. These have one of their own."""
    if isinstance(op, AllocEmpty | MakeVector) and op.dtype in _NARROW:
        return type(op)("float64")
    if isinstance(op, CAReduce) and op.dtype in _NARROW:
        return op.clone(dtype="float64", acc_dtype="float64")
    if isinstance(op, Elemwise) and op.scalar_op == scalar.basic.convert_to_float32:  # as in astype(floatX)
        return Elemwise(scalar.basic.convert_to_float64)
    if isinstance(op, Blockwise) and isinstance(op.core_op, builders.OpFromGraph | Scan):
        return Blockwise(_wide_op(op.core_op), signature=op.signature)
    if not isinstance(op, builders.OpFromGraph | Scan):
        return op
    inputs = {variable: wide_input(variable) for variable in op.inner_inputs}
    results = [r.astype("float64") if _is_narrow(r) else r for r in widened(op.inner_outputs, inputs)]
    if isinstance(op, Scan):
        return Scan(list(inputs.values()), results, op.info, truncate_gradient=op.truncate_gradient)
    return builders.OpFromGraph(
        list(inputs.values()), results, inline=op.is_inline, pullback=op.pullback_overrides
    )
