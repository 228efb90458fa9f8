"""torch.export programs, rebuilt as a tree of modules that really call one another.

The graph is flat, but each node remembers the modules that were running. A run of nodes inside one
module becomes one call of it: what they read from outside is its input, what others read is its output.
"""

from __future__ import annotations

import functools
import inspect
import io
import itertools
import logging
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from divergence.errors import DivergenceError, summary
from divergence.sides.torch.loaders import graphs
from divergence.sides.torch.loaders.formats import Format, reading
from divergence.sides.torch.loaders.graphs import GraphAnatomy, GraphLayer
from divergence.sides.torch.trees import Batch

_DEVICE = re.compile(rb'\{"type": "(?:cuda|mps|xpu)", "index": (?:\d+|null)\}')
Values = dict[fx.Node, Any]


@dataclass(eq=False)
class _Call:
    """One call of one layer."""

    layer: _Layer
    number: int
    inputs: list[fx.Node]
    steps: list[fx.Node | _Call]
    outputs: list[fx.Node]


class _Program:
    def __init__(self, program: Any, root: _Layer, anatomy: GraphAnatomy) -> None:
        self.root, self._anatomy, self.call_spec = root, anatomy, program.call_spec
        self.calls: dict[int, list[_Call]] = {}
        self.state: dict[fx.Node, tuple[nn.Module, str]] = {}
        self.inputs: list[fx.Node] = []
        nodes = list(program.graph.nodes)
        self.kinds = {path: kind for node in nodes for _, (path, kind) in _stack(node)}
        tied: dict[Any, torch.Tensor] = {}
        saved = {**program.constants, **program.state_dict}
        self.places: dict[str, tuple[nn.Module, str]] = {}
        for node, spec in zip(nodes, program.graph_signature.input_specs):
            if spec.kind.name == "USER_INPUT":
                self.inputs.append(node)
                continue
            if not isinstance(saved.get(spec.target), torch.Tensor):
                raise DivergenceError(
                    "The program holds a custom object. Compare the model it was exported from."
                )
            path, _, name = spec.target.rpartition(".")
            graphs.hold(self._layer(path), name, saved[spec.target], spec.kind.name == "PARAMETER", tied)
            self.state[node] = self.places[spec.target] = self._layer(path), name
        self.results = list(zip(program.graph_signature.output_specs, nodes[-1].args[0]))
        body = [node for node in nodes if node.op == "call_function"]
        self.steps = self._steps(body, 0)
        for node in body:
            self._note_mode(node)

    def _layer(self, path: str) -> _Layer:
        layer: Any = self.root
        parts = path.split(".") if path else []
        for end, part in enumerate(parts, 1):
            if part not in layer._modules:
                kind = self.kinds.get(".".join(parts[:end]), "torch.nn.modules.module.Module")
                layer._modules[part] = child = graphs.named_like(_Layer, kind)(self._anatomy)
                child._program = self
            layer = layer._modules[part]
        return layer

    def _steps(self, nodes: list[fx.Node], depth: int) -> list[fx.Node | _Call]:
        def inside(node: fx.Node) -> Any:
            frames = [frame for frame in _stack(node) if frame[1][0]]
            return frames[depth] if depth < len(frames) else None

        steps: list[fx.Node | _Call] = []
        for frame, group in itertools.groupby(nodes, inside):
            run = dict.fromkeys(group)
            if frame is None:
                steps += run
                continue
            read = dict.fromkeys(given for node in run for given in node.all_input_nodes)
            inputs = [n for n in read if n not in run and n not in self.state and n.op != "get_attr"]
            outputs = [node for node in run if any(user not in run for user in node.users)]
            layer = self._layer(frame[1][0])
            body = self._steps(list(run), depth + 1)
            calls = self.calls.setdefault(id(layer), [])
            calls.append(_Call(layer, len(calls), inputs, body, outputs))
            steps.append(calls[-1])
        return steps

    def _note_mode(self, node: fx.Node) -> None:
        if schema := getattr(node.target, "_schema", None):
            given = {**{a.name: value for a, value in zip(schema.arguments, node.args)}, **node.kwargs}
            if graphs.matters_by_mode(schema.name, given):
                self._anatomy.frozen_modes.add(any(given.get(name) for name in graphs.MODE_ARGUMENTS))


def _stack(node: fx.Node) -> list[tuple[str, tuple[str, str]]]:
    frames = node.meta.get("nn_module_stack") or {}
    return [(key, (path.partition("@")[0], str(kind))) for key, (path, kind) in frames.items()]


class _Layer(GraphLayer):
    _program: _Program

    def forward(self, *args: Any, call: int = 0) -> Any:
        plan = self._program.calls[id(self)][call]
        values = self._run(plan.steps, dict(zip(plan.inputs, args)))
        results = tuple(values[node] for node in plan.outputs)
        return results[0] if len(results) == 1 else results

    def _run(self, steps: list[Any], values: Values) -> Values:
        for step in steps:
            if isinstance(step, _Call):
                result = step.layer(
                    *(values[n] for n in step.inputs), **({"call": step.number} if step.number else {})
                )
                values.update(zip(step.outputs, [result] if len(step.outputs) == 1 else result))
                continue
            args, kwargs = (self._filled(part, values) for part in (step.args, step.kwargs))
            if isinstance(step.target, torch._ops.OpOverload):
                values[step] = self._call_op(step.target, list(args), dict(kwargs))
            elif step.target is torch.ops.higher_order.cond:  # torch's own would start the compiler
                values[step] = (args[1] if args[0] else args[2])(*args[3])
            elif step.target is torch.ops.higher_order.wrap_with_autocast:
                values[step] = step.target(self._anatomy.device.type, *args[1:])
            else:
                values[step] = step.target(*args, **kwargs)
        return values

    def _filled(self, argument: Any, values: Values) -> Any:
        if isinstance(argument, tuple | list):
            items = [self._filled(item, values) for item in argument]
            return tuple(items) if isinstance(argument, tuple) else items
        if isinstance(argument, dict):
            return {key: self._filled(item, values) for key, item in argument.items()}
        if not isinstance(argument, fx.Node):
            return self._anatomy.device if isinstance(argument, torch.device) else argument
        if argument.op == "get_attr":
            return functools.partial(
                self._run_branch, getattr(argument.graph.owning_module, str(argument.target))
            )
        return values[argument] if argument in values else getattr(*self._program.state[argument])

    def _run_branch(self, branch: fx.GraphModule, *args: Any) -> Any:
        nodes = list(branch.graph.nodes)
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
        values, outputs = self._run(program.steps, dict(zip(program.inputs, flat))), []
        given = {node.name: values[node] for node in program.inputs}
        for output, node in program.results:
            if output.kind.name == "USER_OUTPUT":
                outputs.append(self._filled(node, values))
            elif output.kind.name.endswith("MUTATION"):
                place = program.places.get(output.target)
                with torch.no_grad():
                    (getattr(*place) if place else given[output.target]).copy_(values[node])
        return pytree.tree_unflatten(outputs, spec.out_spec)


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


def _signature(program: Any, inputs: list[fx.Node]) -> inspect.Signature:
    positional, keywords = program.call_spec.in_spec.child(0), program.call_spec.in_spec.child(1)
    flat = positional.num_leaves == positional.num_children
    names = [inputs[i].name if flat else f"argument_{i}" for i in range(positional.num_children)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *keywords.context)])


def read(path: Path) -> tuple[nn.Module, GraphAnatomy, Batch | None]:
    """The model, and the example that it was exported with. This can run code from the file."""
    level = logging.root.manager.disable
    with reading(path, Format.EXPORTED.value), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)  # torch logs a traceback before it raises
        try:
            program = torch.export.load(_on_cpu(file))
        except RuntimeError as error:
            raise DivergenceError(
                f"{path} could not be loaded by torch {torch.__version__} ({summary(error)}).\n"
                "If it uses custom ops or output classes, name the code that registers them with --model. "
                "Otherwise copy it again, or use the torch version that exported it."
            ) from error
        finally:
            logging.disable(level)
    anatomy = GraphAnatomy()
    kinds = (kind for node in program.graph.nodes for _, (name, kind) in _stack(node) if not name)
    root = graphs.named_like(_Root, next(kinds, "torch.export.ExportedProgram"))(anatomy)
    root._program = _Program(program, root, anatomy)
    anatomy.signature = _signature(program, root._program.inputs)
    anatomy.saved_dtype = graphs.main_dtype(root, program.example_inputs)
    return root, anatomy, program.example_inputs
