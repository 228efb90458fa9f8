"""A quantised layer is a chain of nodes. This finds the last one, which gives the layer's result."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from divergence.sides.onnx import graph
from divergence.sides.onnx.graph import Node
from divergence.trace.schema import ON_QUANTISED_TENSORS, Quantisation

_QUANTISED = re.compile("[Qq]uantize|Integer|QLinear|QGemm|QAttention|NBits|Bnb4")
_ON_A_GRID = ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")  # these compute no layer


def is_quantised(node: Node) -> bool:
    return bool(_QUANTISED.search(node.op_type))


def signed_weights(node: Node, values: Mapping[str, Any], constants: Mapping[str, Any]) -> list[str]:
    """Its int8 weights and their zero points, if it multiplies them by unsigned numbers."""
    if not is_quantised(node) or node.op_type in _ON_A_GRID or values[node.input[0]].dtype == "int8":
        return []
    return [name for name in graph.operands(node) if name in constants and values[name].dtype == "int8"]


class Chains:
    """`constants` are the values that depend on no input."""

    def __init__(self, nodes: Mapping[str, Node], constants: Mapping[str, Any], outputs: set[str]) -> None:
        self._nodes, self._outputs = nodes, outputs
        self._users: dict[str, list[str]] = {}
        self._weights = dict(constants)  # also under their names once they are dequantised
        self._dequantised: set[str] = set()
        for layer, node in nodes.items():
            for name in graph.operands(node):
                self._users.setdefault(name, []).append(layer)
            if node.op_type in _ON_A_GRID and node.input[0] in self._weights:
                self._weights[node.output[0]] = self._weights[node.input[0]]
                self._dequantised.add(node.output[0])

    def ends(self) -> dict[str, Quantisation]:
        found: dict[str, Quantisation] = {}
        for layer, node in self._nodes.items():
            if self._is_a_layer(node):
                end = self._end(layer)
                found[end] = self._quantisation(node, self._nodes[end])
            elif node.op_type == "DequantizeLinear" and node.output[0] not in self._weights:
                found.setdefault(layer, ON_QUANTISED_TENSORS)
        return found

    def _is_a_layer(self, node: Node) -> bool:
        if node.op_type in _ON_A_GRID:
            return False
        if node.op_type == "Gather" and node.input[0] in self._weights:
            user = self._only_user(node)
            if user and self._nodes[user].op_type == "DequantizeLinear":
                return True
        weights = (self._weights[name] for name in node.input if name in self._dequantised)
        return is_quantised(node) or any(weight.ndim > 1 for weight in weights)

    def _only_user(self, node: Node) -> str | None:
        users = self._users.get(node.output[0], [])
        return users[0] if len(users) == 1 and node.output[0] not in self._outputs else None

    def _end(self, layer: str) -> str:
        """After the product come a cast and a scale or else a grid, then a bias, then the result's grid."""
        first, grid = self._nodes[layer].op_type, ["QuantizeLinear", "DequantizeLinear"]
        steps = ["Cast", "Mul"] if first.endswith("Integer") else list(grid)
        steps += ["Add"] if first.endswith("Integer") or "MatMul" in first else []
        for step in (*steps, *grid):
            user = self._only_user(self._nodes[layer])
            if user and self._nodes[user].op_type == step and (step != "Add" or self._adds_a_bias(user)):
                layer = user
        return layer

    def _adds_a_bias(self, layer: str) -> bool:
        weights = [self._weights[name] for name in self._nodes[layer].input if name in self._weights]
        return any(weight.squeeze().ndim <= 1 for weight in weights)

    def _quantisation(self, node: Node, end: Node) -> Quantisation:
        held = [self._weights[name].dtype.name for name in node.input if name in self._dequantised]
        bits = 4 if re.search("NBits|Bnb4|int4", " ".join([node.op_type, *held])) else 8
        bits = next((attribute.i for attribute in node.attribute if attribute.name == "bits"), bits)
        is_table = node.op_type.startswith("Gather")
        is_static = node.op_type.startswith(("QLinear", "QGemm")) or (
            end.op_type == "DequantizeLinear" and not is_table
        )
        input_bits = None if is_table or (bits < 8 and not is_static) else 8
        name = re.sub(r"_(quant|Q\d|Bnb4)$", "", node.name)  # as ONNX Runtime's quantisers rename it
        return Quantisation(
            "static onnx" if is_static else "onnx", f"int{bits}", bits, input_bits, name or None
        )
