"""Reads an ONNX file, and makes small models of parts of its graph."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import FileFormat, reading

Node = Any
_SCOPES = "pkg.torch.onnx.name_scopes"
_LOADS_CODE = ("EPContext", "PyOp", "PythonOp")


def _subgraphs(node: Node) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _every_node(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _every_node(graph.node)


def operands(node: Node) -> list[str]:
    """Its inputs, and what the graphs inside it read from outside."""
    names = [name for name in node.input if name]
    for graph in _subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in operands(inner)] + [v.name for v in graph.output]
        names += [name for name in read if name not in own]
    return list(dict.fromkeys(names))


def scope(node: Node) -> str | None:
    """The torch module that the dynamo exporter made it from. The tracing one puts that in its name."""
    for item in node.metadata_props:
        if item.key == _SCOPES:
            with suppress(ValueError, SyntaxError, TypeError, IndexError):
                return str(ast.literal_eval(item.value)[-2])
    return None


def _tensors(model: Any) -> Iterator[Any]:
    nodes = list(_every_node([*model.graph.node, *(node for f in model.functions for node in f.node)]))
    for graph in (model.graph, *(inner for node in nodes for inner in _subgraphs(node))):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (
            attribute.t,
            *attribute.tensors,
            attribute.sparse_tensor.values,
            attribute.sparse_tensor.indices,
        )


def read(path: Path) -> Any:
    """With its external weights, which must lie in its own folder or below."""
    with reading(path, FileFormat.ONNX.value):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
    folder = path.parent.resolve()
    for tensor in _tensors(model):
        for location in (item.value for item in tensor.external_data if item.key == "location"):
            if not (folder / location).resolve().is_relative_to(folder):
                raise DivergenceError(
                    f"{path} keeps weights in {location[:200]!r}, outside its folder. Nothing was read. "
                    "Copy the files themselves, not links to them, into one folder."
                )
            if not (folder / location).is_file():
                raise DivergenceError(
                    f"{path} keeps its weights in {location[:200]}. Copy that file beside it."
                )
    for node in _every_node([*model.graph.node, *(node for f in model.functions for node in f.node)]):
        if node.op_type in _LOADS_CODE:
            raise DivergenceError(
                f"{path} has a {node.op_type} node, which loads code. Export it without that."
            )
    with reading(path, FileFormat.ONNX.value):
        onnx.load_external_data_for_model(model, str(folder))
    return model


def initial_values(model: Any) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def _info(name: str, value: Any) -> Any:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def part(
    model: Any,
    nodes: Sequence[Node],
    inputs: dict[str, Any],
    outputs: Sequence[str],
    fixed: Sequence[Any] = (),
) -> Any:
    """A model of these nodes. `inputs` are examples, and `fixed` are initializers."""
    graph = helper.make_graph(
        nodes,
        "part",
        [_info(name, value) for name, value in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        fixed,
    )
    return helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(model.ir_version, 4),
    )


def up_to(model: Any, name: str) -> Any:
    """The model as far as one value, which becomes its only output. What leads to it can still be fused."""
    wanted, nodes = {name}, []
    for node in reversed(model.graph.node):
        if wanted.intersection(node.output):
            nodes.append(node)
            wanted.update(operands(node))
    shorter = part(model, nodes[::-1], {}, [name], [t for t in model.graph.initializer if t.name in wanted])
    shorter.graph.input.extend(value for value in model.graph.input if value.name in wanted)
    return shorter
