"""A bias's gradient is a plain sum, so what rounding can do to it is known without running anything.

Before a normalisation that sum cancels, and two healthy sides differ wholly in what is left.
"""

from __future__ import annotations

import numpy as np

from divergence.diagnosis.pair import Pair
from divergence.numerics.limits import Limit
from divergence.terms import Slot
from divergence.trace import traits


def rounding_of_bias(pair: Pair, slot: Slot, lead: int) -> float | None:
    """If both sides hold the sum of the gradient that side `lead` got, how far apart rounding may put them.

    Each channel is held to half the least limit, taken over the norm of its terms. That is less than
    a noise floor or a rounding control would allow. None leaves the judgement to those.
    """
    calls = [side.calls.get(slot.call_key) for side in pair.sides]
    if slot.role not in ("grad", "param_grad") or slot.path != "bias":
        return None
    axes_of_sides = [traits.bias_axis(call) if call else None for call in calls]
    if (axis := axes_of_sides[lead]) is None or None in axes_of_sides:
        return None
    given = pair.sides[lead].entries.get(Slot(slot.layer, slot.call, "output_grad", ""))
    if given and given.tensor.measured and not given.tensor.ref:  # only the other side has the values
        return rounding_of_bias(pair, slot, 1 - lead)
    results = [side.entries[slot].tensor for side in pair.sides]
    dtype = pair.result_precision(slot.call_key, slot)
    if given is None or not all(
        t.ref and t.dtype in ("float32", "float64") for t in (given.tensor, *results)
    ):
        return None
    channels = given.tensor.shape[axis:][:1] if len(given.tensor.shape) >= -axis else None
    if dtype not in ("float32", "float64") or any(t.shape != channels for t in results):
        return None
    terms = np.moveaxis(pair.store.get(given.tensor).data, axis, -1)
    axes = list(range(terms.ndim))
    with np.errstate(all="ignore"):
        total = terms.sum(tuple(axes[:-1]), np.float64)
        norms = np.sqrt(np.einsum(terms, axes, terms, axes, axes[-1:], dtype=np.float64))
        allowed = norms * Limit.nominal(dtype).rel / 2
        sums = np.array([pair.store.get(result).data for result in results], np.float64)
        if not (np.isfinite(allowed) & (np.abs(sums - total) <= allowed)).all():
            return None
    return float(2 * np.linalg.norm(allowed) / (np.linalg.norm(sums, axis=1).max() or 1.0))
