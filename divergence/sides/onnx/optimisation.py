"""Finds the node at which ONNX Runtime's optimisation first changes the results by more than rounding."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

import numpy as np

from divergence.numerics.formats import format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference, measure
from divergence.sides.onnx import graph, runtime
from divergence.sides.sinks import Guide
from divergence.spec import SideSpec
from divergence.trace.schema import Experiment, Inner

_JUMP = 16  # an error that only grows from node to node is the model's own amplification


def first_fault(
    model: Any, nodes: dict[str, graph.Node], plain: Guide, inputs: dict[str, Any], side: SideSpec
) -> Inner | None:
    """`plain` has the nodes' results with no optimisation.

    To make inner values outputs would stop the fusions, so the graph is cut short after one node at a time.
    """
    made = {s.layer: e.tensor for s, e in plain.entries.items() if (s.role, s.path) == ("output", "")}
    layers = [layer for layer in nodes if layer in made and format_of(made[layer].dtype)]
    makers = {nodes[layer].output[0]: layer for layer in layers}

    def error(layer: str, level: str = runtime.level(side)) -> Difference:
        result = runtime.only_output(graph.up_to(model, nodes[layer].output[0]), inputs, side, level)
        return measure(plain.store.get(made[layer]), result, ulp=True)

    def limit(layer: str) -> Limit:
        return Limit(output_limit(made[layer].dtype) / 4, np.inf, np.inf, np.inf)

    def is_wrong(layer: str) -> bool:
        return not limit(layer).admits(error(layer))

    ends = [makers[value.name] for value in model.graph.output if value.name in makers] or layers[-1:]
    if not (wrong := next(filter(is_wrong, ends), None)):
        return None
    before = layers[: layers.index(wrong) + 1]
    layer = before[min(bisect_left(before, True, key=is_wrong), len(before) - 1)]
    # The graph may branch, so the search can land behind the fault.
    while earlier := next(
        (makers[n] for n in graph.operands(nodes[layer]) if n in makers and is_wrong(makers[n])), None
    ):
        layer = earlier
    own = error(layer)
    inherited = max(
        (error(makers[name]).gap for name in graph.operands(nodes[layer]) if name in makers), default=0
    )
    if limit(layer).admits(own) or own.gap <= _JUMP * inherited:
        return None
    left = {level: error(layer, level) for level in runtime.levels_below(side)}
    tried = tuple(
        Experiment(f"optimise={level}", 0, d.rel, limit(layer).admits(d)) for level, d in left.items()
    )
    stage = "ONNX Runtime's optimisation"
    return Inner(
        layer, 0, nodes[layer].op_type, None, "its output", own, limit(layer), stage=stage, experiments=tried
    )
