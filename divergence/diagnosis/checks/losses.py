"""What two scripts make of outputs that agree: their losses, those losses' gradients, and other results."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, inherited_limit, is_multiple
from divergence.numerics.measure import Difference
from divergence.reasons import Reason
from divergence.terms import Phase, Slot
from divergence.trace.result import Finding


def other_loss_options(a: dict[str, str], b: dict[str, str]) -> str | None:
    name = next((name for name in b if a.get(name, b[name]) != b[name]), None)
    return name and f"the loss's {name.rpartition('.')[2]} is {a[name]} on side 0 and {b[name]} on side 1"


class OutputErrors:
    """How far apart the outputs are that a script has had to work with."""

    def __init__(self) -> None:
        self.gap = 0.0  # relative
        self.element = 0.0  # the typical error of one element
        self.first_order = 0.0  # the most that these errors move the loss, by its gradients
        self.dtype: str | None = None  # the arithmetic, if it is coarser than the outputs' dtype

    def note(self, difference: Difference, size: int, slope: float = math.inf) -> None:
        self.first_order += slope * difference.distance if difference.distance else 0.0
        self.gap = max(self.gap, difference.gap)
        self.element = max(self.element, difference.distance / math.sqrt(size or 1))

    def loss_limit(self, size: float, dtype: str | None, is_differentiated: bool = False) -> float:
        """How far apart two losses of that size may be. One that is all rounding has the outputs' error."""
        rounding = max(thresholds.LOSS, thresholds.CLEARLY * Limit.nominal(coarsest([dtype, self.dtype])).rel)
        inherited = inherited_limit(self.gap, thresholds.SCRIPT_GAIN) * size
        if is_differentiated:
            inherited = min(inherited, thresholds.LAYER_GAIN * self.first_order)
        return max(rounding * size, inherited, thresholds.LOSS_PER_OUTPUT_ERROR * self.element)


def slope_of_the_loss(pair: Pair, output: Slot) -> float:
    """The norm of the loss's gradient at an output. Without one, the loss may depend on it in any way."""
    gradients = [side.entries.get(output.with_role("output_grad")) for side in pair.sides]
    norms = [
        pair.sketch(g.tensor).norm if g and (g.tensor.ref or g.tensor.sketch) else math.inf for g in gradients
    ]
    return max(norms) / (pair.sides[1].recording.loss_scale or 1.0)


def other_loss(a: float, b: float, limit: float) -> str | None:
    if abs(a - b) <= limit or a == b or (math.isnan(a) and math.isnan(b)):
        return None
    return f"the outputs agree, but the loss is {a:.6g} on side 0 and {b:.6g} on side 1"


class LossCheck:
    """Follows one model through two scripts, call by call."""

    def __init__(self) -> None:
        self._first_loss: float | None = None

    def run(self, pair: Pair, errors: OutputErrors, drifted: bool) -> list[Finding]:
        return self._backward(pair, errors, drifted) or _computed(pair, errors)

    def _backward(self, pair: Pair, errors: OutputErrors, drifted: bool) -> list[Finding]:
        """The same outputs got another loss, or other gradients back."""
        recording, dtype = pair.sides[1].recording, pair.precision(pair.shared[0].key)
        if recording.backward and recording.holds_state and not recording.ends_in_loss:
            return []  # its gradient came through a later call, which is judged by itself
        a, b = (side.recording.loss for side in pair.sides)
        self._first_loss = a if self._first_loss is None else self._first_loss
        detail = None
        if a is not None and b is not None:
            # Late in a training the loss can be all noise, so it must move on the scale that it began on.
            size = max(min(abs(a), abs(b)), abs(self._first_loss or 0.0) if drifted else 0.0)
            detail = other_loss(a, b, errors.loss_limit(size, dtype, is_differentiated=True))
        limit = thresholds.CLEARLY * Limit.nominal(dtype).rel + thresholds.SCRIPT_GAIN * errors.gap
        returned = (pair.difference(e.slot.with_role("output_grad")) for e in recording.outputs())
        gradient = next((d for d in returned if d and (d.rel > limit or (detail and is_multiple(d)))), None)
        reason: Reason = "script_code"
        if gradient and (detail or not drifted):
            reason, detail = (
                "script_inputs",
                "the outputs agree but their gradients do not, so the targets or loss differ",
            )
        if detail is None:
            return []
        return [
            _finding(
                pair,
                "backward",
                reason,
                detail,
                tensor="the loss's gradient",
                difference=gradient,
                order=-1e9,
            )
        ]


def _computed(pair: Pair, errors: OutputErrors) -> list[Finding]:
    """The script made something else of the same outputs."""
    a, b = (side.recording.computed for side in pair.sides)
    for name in (name for name in b if name in a):
        if errors.gap and (not format_of(b[name].dtype) or a[name].shape != b[name].shape):
            continue  # rounding may flip whole numbers, or which values pass a threshold
        if (difference := pair.between(a[name], b[name])) is None:
            continue
        dtype, root = (
            coarsest([a[name].dtype, b[name].dtype, pair.coarsest_precision]),
            math.sqrt(b[name].size or 1),
        )
        limit = errors.loss_limit(difference.least_scale / root, dtype) * root
        if difference.gap == math.inf or difference.distance > limit:
            detail = f"the layers agree, but the code around them makes {name} differ"
            return [_finding(pair, "forward", "script_code", detail, tensor=name, difference=difference)]
    return []


def _finding(pair: Pair, phase: Phase, reason: Reason, detail: str, **fields: Any) -> Finding:
    found = pair.finding(pair.whole_model, phase, reason, detail=detail, **fields)
    options = other_loss_options(*(side.recording.loss_options for side in pair.sides))
    return replace(found, reason="script_code", detail=options, confirmed=True) if options else found
