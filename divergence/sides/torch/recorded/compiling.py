"""Compiles the steps of a recorded call, as the script compiled the Python that they came from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from divergence.errors import ReplayError
from divergence.sides.torch import internals
from divergence.sides.torch.recorded.events import RecordedOp, Value, made_by, replace_values, used_by


class CompiledSteps:
    """Call `function` with the tensors of `inputs`. It gives those of `outputs`."""

    def __init__(self, steps: list[RecordedOp], wanted: list[Value], compiler: Callable[[Any], Any]) -> None:
        if obstacle := next((step.obstacle for step in steps if step.obstacle), None):
            raise ReplayError(obstacle)
        made = {value for step in steps for value in made_by(step)}
        self.inputs = list(dict.fromkeys(v for step in steps for v in used_by(step) if v not in made))
        self.outputs = [value for value in wanted if value in made]
        graph = fx.Graph()
        nodes = {value: graph.placeholder(f"input_{n}") for n, value in enumerate(self.inputs)}
        grad = None
        for step in steps:
            if step.grad != grad:
                graph.call_function(internals.SET_GRAD_ENABLED, (grad := step.grad,))
            autocast = step.autocast and graph.call_function(internals.ENTER_AUTOCAST, step.autocast)
            kind = "call_method" if isinstance(step.function, str) else "call_function"
            args, kwargs = replace_values((step.args, step.kwargs), nodes.__getitem__)
            nodes[step.results] = graph.create_node(kind, step.function, args, kwargs)
            if autocast:
                graph.call_function(internals.EXIT_AUTOCAST, (autocast,))
        graph.output(tuple(nodes[value] for value in self.outputs))
        # Its method, since to call the module would run the hooks that the script set on every module.
        self.function = compiler(fx.GraphModule(nn.Module(), graph).forward)
