"""torch.export programs, rebuilt as a tree of modules that really call one another.

The graph is flat, but each node remembers the modules that were running. A run of nodes inside one
module becomes one call of it: what they read from outside is its input, what others read is its output.

`torch.export.unflatten` does much the same, but it can lose the buffer updates of a layer that is called
twice, and it makes later calls into layers of their own.
"""

from __future__ import annotations

import functools
import inspect
import io
import itertools
import logging
import operator
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import fx, nn

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.formats import FileFormat, reading
from divergence.sides.torch import internals
from divergence.sides.torch.loaders import graphs
from divergence.sides.torch.loaders.graphs import GraphAnatomy, GraphLayer
from divergence.sides.torch.trees import Batch

_DEVICE = re.compile(rb'\{"type": "(?:cuda|mps|xpu)", "index": (?:\d+|null)\}')
_PROGRAM, _MODULE = "torch.export.ExportedProgram", "torch.nn.modules.module.Module"  # for unnamed classes
Values = dict[fx.Node, Any]


@dataclass
class _Call:
    """One call of one layer."""

    layer: nn.Module
    inputs: list[fx.Node]
    steps: list[fx.Node | _Call]
    outputs: list[fx.Node]
    number: int


def _stack(node: fx.Node) -> list[tuple[str, str, str]]:
    """For each module that was running: a key for that call, the module's path and its class."""
    frames = node.meta.get("nn_module_stack") or {}
    return [(key, path.partition("@")[0], str(kind)) for key, (path, kind) in frames.items()]


class _Program:
    """The layers of a program, and the calls that each of them makes."""

    def __init__(self, exported: Any, anatomy: GraphAnatomy) -> None:
        # In this form the graph reads its weights by name, and writes its own buffer updates.
        flat = exported.module(check_guards=False)
        nodes = list(flat.graph.nodes)
        self._anatomy, self.call_spec = anatomy, exported.call_spec
        self._kinds = {path: kind for node in nodes for _, path, kind in _stack(node)}
        self.layers = {"": graphs.named_like(_Root, self._kinds.get("", _PROGRAM))(self, anatomy)}
        self.calls: dict[nn.Module, list[_Call]] = {}
        for name, value in {**exported.state_dict, **exported.constants}.items():
            if not isinstance(value, torch.Tensor):
                raise DivergenceError(
                    "The program holds a custom object. Compare the model it was exported from."
                )
            path, _, own = name.rpartition(".")
            self._layer(path).hold_tensor(own, value, trains=name in exported.graph_signature.parameters)
        body = [node for node in nodes if node.op == "call_function"]
        self.inputs, self.outputs = flat.graph.find_nodes(op="placeholder"), nodes[-1].args[0]
        self.steps = self._steps(body, 0)
        for node in body:
            if isinstance(node.target, internals.OpOverload):
                names = (argument.name for argument in internals.op_schema(node.target).arguments)
                anatomy.note_mode(node.target.name(), {**dict(zip(names, node.args)), **node.kwargs})

    def _layer(self, path: str) -> _Layer:
        if path not in self.layers:
            parent, _, name = path.rpartition(".")
            layer = graphs.named_like(_Layer, self._kinds.get(path, _MODULE))(self, self._anatomy)
            internals.module_tables(self._layer(parent))[2][name] = self.layers[path] = layer
        return self.layers[path]

    def _steps(self, nodes: list[fx.Node], depth: int) -> list[fx.Node | _Call]:
        def inside(node: fx.Node) -> Any:
            frames = [(key, path) for key, path, _ in _stack(node) if path]
            return frames[depth] if depth < len(frames) else None

        steps: list[fx.Node | _Call] = []
        for frame, group in itertools.groupby(nodes, inside):
            run = dict.fromkeys(group)
            if frame is None:
                steps += run
                continue
            read = dict.fromkeys(given for node in run for given in node.all_input_nodes)
            inputs = [node for node in read if node not in run and node.op != "get_attr"]
            outputs = [node for node in run if any(user not in run for user in node.users)]
            layer, body = self._layer(frame[1]), self._steps(list(run), depth + 1)
            calls = self.calls.setdefault(layer, [])
            calls.append(_Call(layer, inputs, body, outputs, len(calls)))
            steps.append(calls[-1])
        return steps


class _Layer(GraphLayer):
    def __init__(self, program: _Program, anatomy: GraphAnatomy) -> None:
        super().__init__(anatomy)
        self._program = program

    def forward(self, *args: Any, call: int = 0) -> Any:
        plan = self._program.calls[self][call]
        values = self._run(plan.steps, dict(zip(plan.inputs, args)))
        results = tuple(values[node] for node in plan.outputs)
        return results[0] if len(results) == 1 else results

    def _run(self, steps: list[Any], values: Values) -> Values:
        for step in steps:
            if isinstance(step, _Call):
                which = {"call": step.number} if step.number else {}
                result = step.layer(*(values[node] for node in step.inputs), **which)
                values.update(zip(step.outputs, [result] if len(step.outputs) == 1 else result))
                continue
            args, kwargs = self._filled((step.args, step.kwargs), values)
            if isinstance(step.target, internals.OpOverload):
                values[step] = self._call_op(step.target, args, kwargs)
            elif step.target is torch.ops.higher_order.cond:  # torch's own would start the compiler
                values[step] = (args[1] if args[0] else args[2])(*args[3])
            elif step.target is torch.ops.higher_order.wrap_with_autocast:
                values[step] = step.target(self._anatomy.device.type, *args[1:])
            else:
                values[step] = step.target(*args, **kwargs)
        return values

    def _filled(self, arguments: Any, values: Values) -> Any:
        def fill(argument: Any) -> Any:
            if not isinstance(argument, fx.Node):
                return self._anatomy.device if isinstance(argument, torch.device) else argument
            if argument.op != "get_attr":
                return values[argument]
            read = operator.attrgetter(str(argument.target))
            if isinstance(branch := read(argument.graph.owning_module), fx.GraphModule):
                return functools.partial(self._run_branch, list(branch.graph.nodes))
            return read(self._program.layers[""])

        return fx.node.map_aggregate(arguments, fill)

    def _run_branch(self, nodes: list[fx.Node], *args: Any) -> Any:
        values = self._run([node for node in nodes if node.op == "call_function"], dict(zip(nodes, args)))
        return self._filled(nodes[-1].args[0], values)


class _Root(_Layer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program, spec = self._program, self._program.call_spec
        named = list(self._anatomy.signature.bind(*args, **kwargs).arguments.items())
        count = spec.in_spec.child(0).num_children
        flat = spec.in_spec.flatten_up_to((tuple(value for _, value in named[:count]), dict(named[count:])))
        for node, value in zip(program.inputs, flat):
            _check_input(node, value)
        self._start_pass(flat)
        values = self._run(program.steps, dict(zip(program.inputs, flat)))
        return spec.out_spec.unflatten(self._filled(program.outputs, values))


def _check_input(node: fx.Node, value: Any) -> None:
    """The graph is only right for the sizes and constants that it was exported with."""
    saved = node.meta.get("val")
    if isinstance(saved, torch.Tensor) and isinstance(value, torch.Tensor):
        sizes = [size if isinstance(size, int) else None for size in saved.shape]
        if len(sizes) != value.dim() or any(size not in (None, own) for size, own in zip(sizes, value.shape)):
            shape = ", ".join("any" if size is None else str(size) for size in sizes)
            raise ValueError(f"{node.name} was exported for shape ({shape}), not {tuple(value.shape)}")
    elif type(saved) in (bool, int, float, str) and saved != value:
        raise ValueError(f"{node.name} was exported as the constant {saved!r}, not {value!r}")


def _on_cpu(file: IO[bytes]) -> IO[bytes]:
    """The archive with every device renamed: `torch.export.load` has no map_location."""
    archive = zipfile.ZipFile(file)
    if not any(_DEVICE.search(archive.read(name)) for name in archive.namelist() if name.endswith(".json")):
        file.seek(0)
        return file
    changed = io.BytesIO()
    with zipfile.ZipFile(changed, "w") as new:
        for name in archive.namelist():
            data = archive.read(name)
            if name.endswith(".json"):
                data = _DEVICE.sub(b'{"type": "cpu", "index": null}', data)
            elif data.startswith(b"PK\x03\x04") and zipfile.is_zipfile(io.BytesIO(data)):
                saved = io.BytesIO()
                torch.save(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False), saved)
                data = saved.getvalue()
            new.writestr(name, data)
    changed.seek(0)
    return changed


def _signature(program: _Program) -> inspect.Signature:
    positional, keywords = program.call_spec.in_spec.child(0), program.call_spec.in_spec.child(1)
    flat = positional.num_leaves == positional.num_children
    names = [program.inputs[i].name if flat else f"argument_{i}" for i in range(positional.num_children)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *keywords.context)])


def read(path: Path) -> tuple[nn.Module, GraphAnatomy, Batch | None]:
    """The model, and the example that it was exported with. This can run code from the file."""
    level = logging.root.manager.disable
    with reading(path, FileFormat.EXPORTED.value), path.open("rb") as file:
        logging.disable(logging.WARNING)  # torch logs a traceback before it raises
        try:
            exported = torch.export.load(_on_cpu(file))
        except RuntimeError as error:
            raise DivergenceError(
                f"{path} could not be loaded by torch {torch.__version__} ({summary(error)}).\n"
                "If it uses custom ops or output classes, name the code that registers them with --model. "
                "Otherwise copy it again, or use the torch version that exported it."
            ) from error
        finally:
            logging.disable(level)
        return rebuilt(exported)


def rebuilt(exported: torch.export.ExportedProgram) -> tuple[nn.Module, GraphAnatomy, Batch | None]:
    anatomy = GraphAnatomy()
    program = _Program(exported, anatomy)
    anatomy.signature = _signature(program)
    anatomy.saved_dtype = graphs.main_dtype(program.layers[""], exported.example_inputs)
    return program.layers[""], anatomy, exported.example_inputs
