"""Turns the graphs that torch.compile traced for the script into events.

No op inside a compiled layer can be watched, and to trace it again would go through the user's Python. So a
copy is kept of each graph that the script's own call hands to its back end.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from divergence.sides.torch import internals
from divergence.sides.torch.capture import sources
from divergence.sides.torch.recorded.events import (
    Enter,
    Exit,
    Fetch,
    RecordedOp,
    Value,
    replace_values,
    used_by,
    values_in,
)
from divergence.sides.torch.recorded.recorder import OpRecorder
from divergence.sides.torch.recorded.step_writer import autocast_for, obstacle_of
from divergence.trace.schema import Call, state_name

_PARTLY_UNSEEN = "a part of it ran outside the graphs that were compiled while recording"
_running = threading.local()  # `listener` is told of each graph that this thread runs


@dataclass(frozen=True)
class _Node:
    step: RecordedOp
    calls: tuple[tuple[str, Call], ...]  # the layer calls that it is inside: the tracer's key, and the call


class _Graph:
    """A copy of a traced graph, which a back end may change. Layers are named from the compiled one."""

    def __init__(self, module: fx.GraphModule, layers: Mapping[str, nn.Module]) -> None:
        self.inputs: list[Value] = []
        self.constants: dict[Value, Any] = {}
        self.nodes: list[_Node] = []
        self.tensors: set[Value] = set()  # the values that are tensors, and not sizes or tuples
        self.obstacle = _obstacle_in(module)
        self._names = {str(id(layer)): (name, layer) for name, layer in layers.items() if name}
        values = {node: Value() for node in module.graph.nodes}
        value_of: Callable[[fx.Node], Any] = values.__getitem__
        for node, value in values.items():
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            if isinstance(node.meta.get("example_value"), torch.Tensor):
                self.tensors.add(value)
            if node.op == "placeholder":
                self.inputs.append(value)
            elif node.op == "get_attr":
                held = functools.reduce(getattr, node.target.split("."), module)
                self.constants[value] = internals.without_hooks(held) if isinstance(held, nn.Module) else held
            elif node.op == "output":
                self.outputs = args[0]
            else:
                source = sources.last_line_of(node.stack_trace or "")
                step = RecordedOp(node.target, args, kwargs, value, source=source, is_always_needed=True)
                self.nodes.append(_Node(step, tuple(self._calls_around(node, source))))
        self._names.clear()

    def _calls_around(self, node: fx.Node, source: str | None) -> Iterator[tuple[str, Call]]:
        for key in node.meta.get("nn_module_stack", ()):
            if found := self._names.get(key.partition("@")[0]):
                name, layer = found
                call = Call(name, 0, internals.class_name(layer), training=layer.training)
                call.builtin = type(layer).__module__.startswith("torch.nn.modules")
                call.source = sources.definition(type(layer)) or source
                yield key, call


def _obstacle_in(module: fx.GraphModule) -> str | None:
    """A graph can call functions of the user's, which the tracer was told to leave as they are."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            return "its compiled graph calls a module"
        for node in part.graph.nodes:
            target = getattr(node.target, "default", node.target)
            if node.op == "call_function" and isinstance(target, internals.OpOverload):
                if obstacle := obstacle_of(target):
                    return obstacle
            elif node.op == "call_function" and not internals.is_plain_graph_function(target):
                return f"its compiled graph calls {getattr(target, '__name__', 'a function')}"
    return None


class Pieces:
    """Runs the compiled, scripted and quantised layers of one call.

    Without a `recorder`, it only keeps the graphs that get compiled, for a later call that has one.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], recorder: OpRecorder | None, fail: Callable[[Exception], None]
    ) -> None:
        self._layers, self._recorder, self._fail = layers, recorder, fail
        self._counts: Counter[str] = Counter()

    def run(
        self, name: str, is_compiled: bool, plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        recorder = self._recorder
        with ExitStack() as stack:
            if recorder:
                stack.enter_context(recorder.suspended())
                recorder.scope.unknown_is_obstacle = _PARTLY_UNSEEN
                if not is_compiled:
                    recorder.refuse("it runs as one piece")
            if is_compiled:
                stack.enter_context(internals.wrapped_back_end(functools.partial(self._compile, name)))
                stack.enter_context(_listening(functools.partial(self._add, name) if recorder else None))
            return plain(*args, **kwargs)

    def _compile(self, name: str, module: fx.GraphModule, compile_it: Callable[[], Any]) -> Any:
        start, graph = f"{name}." if name else "", None
        try:
            inside = {n.removeprefix(start): each for n, each in self._layers.items() if n.startswith(start)}
            graph = _Graph(module, inside)
        except Exception as error:
            self._fail(error)
        return compile_it() if graph is None else _reporting(compile_it(), graph)

    def _add(self, name: str, graph: _Graph, given: list[Any], results: Any) -> None:
        try:
            with internals.unwatched():
                self._add_events(name, graph, given, results)
        except Exception as error:
            self._fail(error)

    def _add_events(self, name: str, graph: _Graph, given: list[Any], results: Any) -> None:
        assert self._recorder is not None
        known, scope = self._recorder.known, self._recorder.scope
        if graph.obstacle:
            self._recorder.refuse(graph.obstacle)
            return
        bound: dict[Value, Any] = {node.step.results: Value() for node in graph.nodes}
        state: dict[Value, Fetch] = {}
        device_type = "cpu"
        for place, argument in [*zip(graph.inputs, given), *graph.constants.items()]:
            if not isinstance(argument, torch.Tensor):
                bound[place] = argument
                continue
            bound[place] = value = known.used(argument, scope)
            device_type = device_type if argument.is_cpu else argument.device.type
            if cells := known.untouched_state(argument):
                state[value] = Fetch(value, argument.device, cells)
        passed = {bound[value] for value in graph.tensors if isinstance(bound.get(value), Value)} - set(state)
        returned = replace_values(graph.outputs, bound.__getitem__)
        nodes = list(_bound_nodes(graph, bound, device_type))
        self._add_calls(name, nodes, 0, state, passed, set(values_in(returned)))
        for value, tensor in zip(returned, results):
            if isinstance(value, Value) and isinstance(tensor, torch.Tensor):
                known.made(tensor, value, scope)

    def _add_calls(
        self,
        name: str,
        nodes: list[_Node],
        depth: int,
        state: dict[Value, Fetch],
        passed: set[Value],
        used_later: set[Value],
    ) -> None:
        """Add the nodes of one call, `depth` calls below the compiled layer. `passed` values can cross."""
        assert self._recorder is not None
        events = self._recorder.scope.events
        last_use = {value: position for position, node in enumerate(nodes) for value in used_by(node.step)}
        for start, stop in _runs(nodes, depth):
            inside = nodes[start:stop]
            if len(inside[0].calls) == depth:
                step = inside[0].step
                events.extend([*(replace(state[v]) for v in used_by(step) if v in state), step])
                continue
            made = [node.step.results for node in inside]
            used = dict.fromkeys(value for node in inside for value in used_by(node.step))
            inputs = [value for value in used if value in passed - set(made)]
            outputs = [v for v in made if v in passed and (v in used_later or last_use.get(v, 0) >= stop)]
            call = inside[0].calls[depth][1]
            layer = state_name(name, call.layer)
            events.append(Enter(replace(call, layer=layer, call=self._counts[layer]), _by_path(inputs)))
            self._counts[layer] += 1
            self._add_calls(name, inside, depth + 1, state, passed, set(outputs))
            events.append(Exit({"": outputs[0]} if len(outputs) == 1 else _by_path(outputs)))


def _by_path(values: list[Value]) -> dict[str, Value]:
    return {str(position): value for position, value in enumerate(values)}


def _runs(nodes: list[_Node], depth: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each child call's nodes, and of each single node between them."""
    keys = [node.calls[depth][0] if len(node.calls) > depth else None for node in nodes]
    starts = [n for n, key in enumerate(keys) if key is None or n == 0 or key != keys[n - 1]]
    return zip(starts, [*starts[1:], len(nodes)])


def _bound_nodes(graph: _Graph, bound: dict[Value, Any], device_type: str) -> Iterator[_Node]:
    """The nodes on this run's values. Each carries its gradient mode and autocast, so it can run alone."""
    grad, autocasts = torch.is_grad_enabled(), [autocast_for(device_type)]
    for node in graph.nodes:
        step = node.step
        if step.function is internals.SET_GRAD_ENABLED:
            grad = step.args[0]
        elif step.function is internals.ENTER_AUTOCAST:
            autocasts.append(_entered_autocast(*step.args))
        elif step.function is internals.EXIT_AUTOCAST:
            autocasts.pop()
        else:
            args, kwargs, results = replace_values((step.args, step.kwargs, step.results), bound.__getitem__)
            step = replace(step, args=args, kwargs=kwargs, results=results, grad=grad, autocast=autocasts[-1])
            yield _Node(step, node.calls)


def _entered_autocast(
    device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: Any
) -> tuple[str, torch.dtype] | None:
    return (device_type, dtype or torch.get_autocast_dtype(device_type)) if enabled else None


@contextmanager
def _listening(listener: Callable[[_Graph, list[Any], Any], None] | None) -> Iterator[None]:
    _running.listener = listener
    try:
        yield
    finally:
        _running.listener = None


def _reporting(compiled: Callable[..., Any], graph: _Graph) -> Callable[..., Any]:
    """The script keeps this function for all its later calls, of which only a few are recorded."""

    @functools.wraps(compiled, updated=())
    def run(*given: Any) -> Any:
        results = compiled(*given)
        if listener := getattr(_running, "listener", None):
            listener(graph, list(given), results)
        return results

    return run
