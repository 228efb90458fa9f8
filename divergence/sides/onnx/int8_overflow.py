"""Finds the first quantised layer whose products overflow.

On x86 processors without VNNI, ONNX Runtime adds each two products of uint8 and int8 in 16 bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from divergence.numerics import thresholds
from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import measure, same_bits
from divergence.sides.failures import raise_if_ours
from divergence.sides.onnx import graph, runtime
from divergence.sides.sinks import Guide
from divergence.spec import SideSpec
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import Experiment, Inner


def first(
    model: Any, layers: dict[str, graph.Node], plain: Guide, inputs: dict[str, Any], side: SideSpec
) -> Inner | None:
    """`layers` has the last node of each quantised layer. `plain` has their results, node by node."""
    exact = side.changed("int8", "exact")
    own = side.changed("optimise", runtime.level(exact))  # so that only the products set the two apart

    def both(value: str) -> tuple[Array, Array]:
        shorter = graph.up_to(model, value)
        right, made = (runtime.only_output(shorter, inputs, on, runtime.level(on)) for on in (exact, own))
        return right, made

    try:
        worst = max(measure(*both(output.name)).gap for output in model.graph.output)
    except Exception as error:  # the setting breaks products of two signed tensors, which cannot overflow
        raise_if_ours(error)
        return None
    if worst <= output_limit("float32"):
        return None
    for layer, node in layers.items():
        right, made = both(node.output[0])
        alone = plain.values(Slot(layer, 0, "output", ""))
        if alone is None or same_bits(right, made):
            continue
        wrong, left = measure(alone, made, ulp=True), measure(alone, right)
        tried = Experiment("int8=exact", error=left.rel, fixed=left.gap < wrong.gap / thresholds.CLEARLY)
        limit, stage = Limit(Limit.nominal("float32").rel, np.inf, np.inf, np.inf), traits.EXPORT_KERNEL
        return Inner(
            layer, 0, node.op_type, None, "its output", wrong, limit, stage=stage, experiments=(tried,)
        )
    return None
