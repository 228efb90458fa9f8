"""TorchScript, rebuilt as a tree of Python modules that really call one another.

TorchScript's own executor hides its layers, so each method's graph is run here, node by node.
"""

from __future__ import annotations

import collections
import copy
import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch.loaders import graphs, script_ops, traced
from divergence.sides.torch.loaders.formats import Format, reading
from divergence.sides.torch.loaders.graphs import GraphAnatomy, GraphLayer
from divergence.sides.torch.trees import Batch

Values = dict[int, Any]
Step = Callable[["_Layer", Values, list[Any]], Any]  # the running layer, its values, the node's operands
_C: Any = torch._C  # its stubs lack much of this
_UNPACKS = ("prim::ListUnpack", "prim::TupleUnpack", "prim::If", "prim::Loop")


class _Object:
    """An instance of a TorchScript class."""

    def __init__(self, kind: str) -> None:
        self._kind = kind


@dataclass
class _Block:
    inputs: list[int]
    steps: list[tuple[Step, list[int], list[int], bool]]  # with its operands, results, and whether it unpacks
    outputs: list[int]

    def run(self, layer: _Layer, values: Values, args: Any = ()) -> list[Any]:
        values.update(zip(self.inputs, args))
        for step, operands, results, unpacks in self.steps:
            result = step(layer, values, [values[number] for number in operands])
            values.update(zip(results, result if unpacks else [result], strict=unpacks))
        return [values[number] for number in self.outputs]


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _unsupported(what: str) -> DivergenceError:
    return DivergenceError(
        f"The TorchScript model uses {what}, which cannot be run layer by layer. "
        "For a custom op, name the code that loads it with --model; otherwise compare the original model."
    )


class _Program:
    """Turns the archive's functions into steps, and its modules into layers."""

    def __init__(self, unit: Any, anatomy: GraphAnatomy) -> None:
        self._unit, self._anatomy = unit, anatomy
        self._blocks: dict[tuple[int, str], _Block] = {}
        self._tied: dict[Any, torch.Tensor] = {}

    def build(self, module: Any, base: type) -> _Layer:
        kind = module._type().qualified_name()
        layer = graphs.named_like(base, re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", kind))(
            self._anatomy
        )
        layer._program, layer._kind = self, kind
        for holder, trains in ((_C.ParameterDict, True), (_C.BufferDict, False)):
            for name, tensor in holder(module).items():
                if isinstance(tensor, torch.Tensor):
                    graphs.hold(layer, name, tensor, trains, self._tied)
        for name, child in torch._C.ModuleDict(module).items():
            layer._modules[name] = self.build(child, _Layer)
        layer._saved = module
        return layer

    def prepare(self, layer: _Layer) -> None:
        """Read every method now, so that the tensors in them are known as the layer's state."""
        for name in layer._saved._method_names():
            self.function(layer, f"{layer._kind}.{name}")

    def function(self, layer: _Layer, name: str) -> _Block:
        if (id(layer), name) not in self._blocks:
            if (function := self._unit.find_function(name)) is None:
                raise _unsupported(name)
            self._blocks[id(layer), name] = self._block(layer, function.graph)
        return self._blocks[id(layer), name]

    def _block(self, layer: _Layer, block: Any) -> _Block:
        steps = [
            (self._step(layer, node), _numbers(node.inputs()), _numbers(node.outputs()),
             node.outputsSize() > 1 or node.kind() in _UNPACKS)
            for node in block.nodes()
        ]  # fmt: skip
        return _Block(_numbers(block.inputs()), steps, _numbers(block.outputs()))

    def _step(self, owner: _Layer, node: Any) -> Step:
        kind = node.kind()
        if kind == "prim::Constant":
            return self._constant(owner, node.output())
        if kind in ("prim::If", "prim::Loop"):
            return _control(kind, [self._block(owner, block) for block in node.blocks()])
        if kind == "prim::fork":
            forked = self._block(owner, node.g("Subgraph"))
            return lambda layer, _, args: forked.run(layer, {}, args)[0]
        if kind == "prim::CallFunction":
            function = self.function(owner, node.inputsAt(0).type().annotation_str)
            return lambda layer, _, args: function.run(layer, {}, args[1:])[0]
        if kind in ("prim::CallMethod", "prim::Enter", "prim::Exit"):
            name = node.s("name") if node.hasAttribute("name") else f"__{kind[6:].lower()}__"
            more = [None] * 3 * (kind == "prim::Exit")
            return lambda layer, _, args: layer._call_method(args[0], name, [*args[1:], *more])
        if kind in ("prim::GetAttr", "prim::SetAttr"):
            name = node.s("name")
            if kind == "prim::SetAttr":
                return lambda _, __, args: _set(args[0], name, args[1])
            return lambda _, __, args: _get(args[0], name)
        operation = _python_operation(node)
        if operation:
            return lambda _, __, args: operation(*args)
        return self._operator(node)

    def _constant(self, owner: _Layer, output: Any) -> Step:
        value = None if output.type().kind() == "FunctionType" else output.toIValue()
        if isinstance(value, torch.device):
            return lambda layer, *_: layer._anatomy.device
        if isinstance(value, torch.Tensor) and value.dim():  # a number is welcome on any device
            name = f"constant_{sum(name.startswith('constant_') for name in owner._buffers)}"
            graphs.hold(owner, name, value, False, self._tied)
            return lambda *_: owner._buffers[name]
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            names = [f"constant_{len(owner._buffers)}_{position}" for position in range(len(value))]
            for name, tensor in zip(names, value):
                graphs.hold(owner, name, tensor, False, self._tied)
            return lambda *_: [owner._buffers[name] for name in names]
        return lambda *_: copy.copy(value) if isinstance(value, list | dict) else value

    def _operator(self, node: Any) -> Step:
        kind = node.kind()
        try:
            schema = torch._C.parse_schema(node.schema())
            space, _, name = kind.partition("::")
            op = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
        except (RuntimeError, AttributeError):

            def refuse(*_: Any) -> None:  # only if it is reached
                raise _unsupported(kind)

            return refuse
        names = [argument.name for argument in schema.arguments]
        fixed = {n: v.toIValue() for n, v in zip(names, node.inputs()) if v.node().kind() == "prim::Constant"}
        mode = next((fixed[name] for name in graphs.MODE_ARGUMENTS if name in fixed), None)
        if mode is not None and graphs.matters_by_mode(kind, fixed):
            self._anatomy.frozen_modes.add(bool(mode))
        count = sum(not argument.kwarg_only for argument in schema.arguments)
        return lambda layer, _, args: layer._call_op(op, args[:count], dict(zip(names[count:], args[count:])))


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


def _control(kind: str, blocks: list[_Block]) -> Step:
    def loop(layer: _Layer, values: Values, args: list[Any]) -> list[Any]:
        most, going, *carried = args
        for turn in range(most):
            if not going:
                break
            going, *carried = blocks[0].run(layer, values, [turn, *carried])
        return carried

    if kind == "prim::Loop":
        return loop
    return lambda layer, values, args: blocks[0 if args[0] else 1].run(layer, values)


def _get(holder: Any, name: str) -> Any:
    if not isinstance(holder, _Layer):
        return getattr(holder, name)
    if name == "_flat_weights":  # an RNN's list of its own parameters
        return [holder._parameters[own] for own in holder._saved.getattr("_flat_weights_names")]
    for held in (holder._parameters, holder._buffers, holder._modules, vars(holder)):
        if name in held:
            return held[name]
    vars(holder)[name] = holder._saved.getattr(name)
    return vars(holder)[name]


def _set(holder: Any, name: str, value: Any) -> None:
    places: Any = (holder._parameters, holder._buffers) if isinstance(holder, _Layer) else ()
    next((held for held in places if name in held), vars(holder))[name] = value


class _Layer(GraphLayer):
    _program: _Program
    _kind: str
    _saved: Any

    def forward(self, *args: Any, method: str = "forward") -> Any:
        return self._run(self, method, list(args))

    def _run(self, holder: Any, method: str, args: list[Any]) -> Any:
        return self._program.function(self, f"{holder._kind}.{method}").run(self, {}, [holder, *args])[0]

    def _call_method(self, holder: Any, method: str, args: list[Any]) -> Any:
        if not isinstance(holder, _Layer | _Object):
            return getattr(holder, method)(*args)
        if not isinstance(holder, _Layer):
            return self._run(holder, method, args)
        # A trace has forward1, forward2, ... for later calls, and an overloaded layer has forward__0.
        if holder is self or not re.fullmatch(r"forward(_*\d+)?", method):
            return holder._run(holder, method, args)
        return holder(*args) if method == "forward" else holder(*args, method=method)


class _Root(_Layer):
    _entry: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._anatomy.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self._start_pass(bound.args)
        return self._run(self, self._entry, list(bound.args))


def _signature(method: Any) -> inspect.Signature:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature([
        inspect.Parameter(a.name, kind, default=a.default_value if a.has_default_value() else empty)
        for a in method.schema.arguments[1:]
    ])  # fmt: skip


def _attributes(layer: _Layer) -> None:
    """Copy the plain attributes that its methods read, so that tensors among them move with the rest."""
    for method in layer._saved._method_names():
        for node in layer._saved._get_method(method).graph.findAllNodes("prim::GetAttr"):
            if node.inputsAt(0).type() == layer._saved._type():
                _get(layer, node.s("name"))


def read(path: Path, data: bytes | None = None) -> tuple[nn.Module, GraphAnatomy, Batch | None]:
    """The model, with no example: TorchScript keeps none. This can run code from the file."""
    data = data or path.read_bytes()
    unit, anatomy = torch._C.CompilationUnit(), GraphAnatomy()
    with reading(path, Format.TORCHSCRIPT.value), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            module = _C.import_ir_module_from_buffer(unit, data, torch.device("cpu"), {}, False)
        except RuntimeError as error:
            if unknown := re.search(r"Unknown (?:builtin op|type name):? '?([\w:.]+\w)", str(error)):
                raise _unsupported(unknown[1]) from None
            raise
    entry = next((name for name in ("forward", "forward__0") if module._has_method(name)), None)
    if entry is None:
        raise DivergenceError(f"{path} has no forward method. Save a module that has one.")
    program = _Program(unit, anatomy)
    root: Any = program.build(module, _Root)
    root._entry = entry
    for layer in root.modules():
        program.prepare(layer)
        _attributes(layer)
    anatomy.signature, anatomy.saved_dtype = _signature(module._get_method(entry)), graphs.main_dtype(root)
    with reading(path, Format.TORCHSCRIPT.value):
        anatomy.traced = traced.inputs(data)
    return root, anatomy, None
