"""TorchScript, rebuilt as a tree of Python modules that really call one another.

TorchScript's own executor hides its layers, so each method's graph is run here, node by node.
"""

from __future__ import annotations

import collections
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import FileFormat, reading
from divergence.sides.torch import internals
from divergence.sides.torch.internals import SavedScript
from divergence.sides.torch.loaders import graphs, script_ops, traced
from divergence.sides.torch.loaders.graphs import GraphAnatomy, GraphLayer

Values = dict[int, Any]  # by the graph's number for each
_UNPACKS = ("prim::ListUnpack", "prim::TupleUnpack", "prim::If", "prim::Loop")


class _Object:
    """An instance of a TorchScript class."""

    def __init__(self, script_class: str) -> None:
        self.script_class = script_class


def _unsupported(what: str) -> DivergenceError:
    return DivergenceError(
        f"The TorchScript model uses {what}, which cannot be run layer by layer. "
        "For a custom op, name the code that loads it with --model; otherwise compare the original model."
    )


class _Layer(GraphLayer):
    def __init__(self, saved: SavedScript, anatomy: GraphAnatomy) -> None:
        super().__init__(anatomy)
        self._saved, self.script_class = saved, saved.type.qualified_name()
        self._constants: dict[Any, Any] = {}  # for each constant of tensors, their names as buffers
        for name, tensor in {**saved.parameters, **saved.buffers}.items():
            if isinstance(tensor, torch.Tensor):
                self.hold_tensor(name, tensor, trains=name in saved.parameters)
        for name, child in saved.children.items():
            internals.module_tables(self)[2][name] = _named(_Layer, child)(child, anatomy)
        for method in saved.methods.values():
            for node in self._nodes(method.graph):
                self._prepare(node)

    def _graph(self, name: str) -> Any:
        if (function := self._saved.find_function(name)) is None:
            raise _unsupported(name)
        return function.graph

    def _nodes(self, block: Any) -> Iterator[Any]:
        """Every node that the block can reach, short of calling a method."""
        for node in block.nodes():
            yield node
            if node.kind() == "prim::CallFunction":
                yield from self._nodes(self._graph(node.inputsAt(0).type().annotation_str))
            for inner in [node.g("Subgraph")] if node.kind() == "prim::fork" else node.blocks():
                yield from self._nodes(inner)

    def _prepare(self, node: Any) -> None:
        """Make the tensors that a node names part of the layer's state, so that they move with the rest."""
        if node.kind() == "prim::GetAttr" and node.inputsAt(0).type() == self._saved.type:
            self.script_attribute(node.s("name"))
        elif node.kind() == "prim::Constant" and node.output() not in self._constants:
            value, name = self._constant(node.output()), f"constant_{len(self._constants)}"
            if isinstance(value, torch.Tensor) and value.dim():  # a number is welcome on any device
                self._constants[node.output()] = name
                self.hold_tensor(name, value, trains=False)
            elif isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
                names = self._constants[node.output()] = [f"{name}_{i}" for i in range(len(value))]
                for name, tensor in zip(names, value):
                    self.hold_tensor(name, tensor, trains=False)
        elif op := _operator(node.schema()):
            inputs = zip(internals.op_schema(op).arguments, node.inputs())
            fixed = {
                a.name: value.toIValue() for a, value in inputs if value.node().kind() == "prim::Constant"
            }
            self._anatomy.note_mode(node.kind(), fixed)

    def _constant(self, output: Any) -> Any:
        if names := self._constants.get(output):
            return getattr(self, names) if isinstance(names, str) else [getattr(self, n) for n in names]
        value = None if output.type().kind() == "FunctionType" else output.toIValue()
        return self._anatomy.device if isinstance(value, torch.device) else value

    def script_attribute(self, name: str) -> Any:
        if weights := self._saved.rnn_weight_names(name):
            return [getattr(self, weight) for weight in weights]
        if name not in (table := _table(self, name)):
            table[name] = self._saved.attribute(name)
        return table[name]

    def forward(self, *args: Any, method: str = "forward") -> Any:
        return self.run_method(self, method, args)

    def run_method(self, holder: _Layer | _Object, method: str, args: Any) -> Any:
        return self._run(self._graph(f"{holder.script_class}.{method}"), {}, [holder, *args])[0]

    def _call_method(self, holder: Any, method: str, args: list[Any]) -> Any:
        if isinstance(holder, _Object):
            return self.run_method(holder, method, args)
        if not isinstance(holder, _Layer):
            return getattr(holder, method)(*args)
        # A trace has forward1, forward2, ... for later calls, and an overloaded layer has forward__0.
        if holder is self or not re.fullmatch(r"forward(_*\d+)?", method):
            return holder.run_method(holder, method, args)
        return holder(*args) if method == "forward" else holder(*args, method=method)

    def _run(self, block: Any, values: Values, args: Any = ()) -> list[Any]:
        values.update(zip((value.unique() for value in block.inputs()), args))
        for node in block.nodes():
            # By position, because torch's iterators take far longer.
            operands = [values[node.inputsAt(i).unique()] for i in range(node.inputsSize())]
            results = [node.outputsAt(i).unique() for i in range(node.outputsSize())]
            result = self._evaluate(node, operands, values)
            unpacks = len(results) > 1 or node.kind() in _UNPACKS
            values.update(zip(results, result if unpacks else [result], strict=unpacks))
        return [values[value.unique()] for value in block.outputs()]

    def _evaluate(self, node: Any, args: list[Any], values: Values) -> Any:
        match node.kind():
            case "prim::Constant":
                return self._constant(node.output())
            case "prim::If":
                return self._run(list(node.blocks())[0 if args[0] else 1], values)
            case "prim::Loop":
                most, going, *carried = args
                for turn in range(most):
                    if not going:
                        break
                    going, *carried = self._run(next(node.blocks()), values, [turn, *carried])
                return carried
            case "prim::fork":
                return self._run(node.g("Subgraph"), {}, args)[0]
            case "prim::CallFunction":
                return self._run(self._graph(node.inputsAt(0).type().annotation_str), {}, args[1:])[0]
            case "prim::CallMethod":
                return self._call_method(args[0], node.s("name"), args[1:])
            case "prim::Enter":
                return self._call_method(args[0], "__enter__", [])
            case "prim::Exit":
                return self._call_method(args[0], "__exit__", [None] * 3)
            case "prim::GetAttr" if isinstance(args[0], _Layer):
                return args[0].script_attribute(node.s("name"))
            case "prim::GetAttr":
                return getattr(args[0], node.s("name"))
            case "prim::SetAttr":
                return _table(args[0], node.s("name")).update({node.s("name"): args[1]})
        if operation := _python_operation(node):
            return operation(*args)
        if (op := _operator(node.schema())) is None:
            raise _unsupported(node.kind())
        keywords = [argument.name for argument in internals.op_schema(op).arguments if argument.kwarg_only]
        count = len(args) - len(keywords)
        return self._call_op(op, args[:count], dict(zip(keywords, args[count:])))


class _Root(_Layer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._anatomy.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self._start_pass(bound.args)
        return self.run_method(self, _entry(self._saved), bound.args)


def _named(base: type, saved: SavedScript) -> type:
    return graphs.named_like(
        base, re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", saved.type.qualified_name())
    )


def _entry(saved: SavedScript) -> str:
    return "forward" if "forward" in saved.methods else "forward__0"


def _table(holder: Any, name: str) -> dict[str, Any]:
    """The dict that holds this attribute, or would."""
    tables = internals.module_tables(holder) if isinstance(holder, _Layer) else []
    return next((table for table in tables if name in table), vars(holder))


@cache
def _operator(schema_text: str) -> Any:
    try:
        schema = internals.parse_schema(schema_text)
        space, _, name = schema.name.partition("::")
        return getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    except (RuntimeError, AttributeError):
        return None


def _python_operation(node: Any) -> Callable[..., Any] | None:
    kind = node.kind()
    if kind == "prim::TupleConstruct":
        made = node.output().type()
        fields = re.findall(r"(\w+) : ", re.sub(r"(?<!^NamedTuple)\([^()]*\)", "", made.str()))
        if made.str().startswith("NamedTuple") and len(fields) == node.inputsSize():
            return collections.namedtuple("Fields", fields, rename=True)  # type: ignore[misc]
        return lambda *items: items
    if kind == "prim::TupleSlice":
        span = slice(node.i("beg"), node.i("end"))
        return lambda items: items[span]
    if kind == "prim::CreateObject":
        name = node.output().type().qualified_name()
        return lambda: _Object(name)
    if kind == "prim::isinstance":
        kinds = node.tys("types")
        return lambda value: any(script_ops.is_instance(value, wanted) for wanted in kinds)
    if kind == "prim::ConstantChunk":
        chunks, dim = node.i("chunks"), node.i("dim")
        return lambda tensor: tensor.chunk(chunks, dim)
    on_container = node.inputsSize() and node.inputsAt(0).type().kind() in ("ListType", "DictType")
    return script_ops.ALWAYS.get(kind) or (script_ops.ON_CONTAINERS.get(kind) if on_container else None)


def _signature(method: Any) -> inspect.Signature:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature([
        inspect.Parameter(a.name, kind, default=a.default_value if a.has_default_value() else empty)
        for a in method.schema.arguments[1:]
    ])  # fmt: skip


def read(path: Path, data: bytes) -> tuple[nn.Module, GraphAnatomy]:
    """The model in an archive. This can run code from the file."""
    anatomy = GraphAnatomy()
    with reading(path, FileFormat.TORCHSCRIPT.value):
        try:
            saved = SavedScript.load(data)
        except RuntimeError as error:
            if unknown := re.search(r"Unknown (?:builtin op|type name):? '?([\w:.]+\w)", str(error)):
                raise _unsupported(unknown[1]) from None
            raise
        anatomy.traced = traced.inputs(data)
    if _entry(saved) not in saved.methods:
        raise DivergenceError(f"{path} has no forward method. Save a module that has one.")
    root = _named(_Root, saved)(saved, anatomy)
    anatomy.signature, anatomy.saved_dtype = _signature(saved.methods[_entry(saved)]), graphs.main_dtype(root)
    return root, anatomy
