"""Whether two scripts give their models and losses the same data. That needs no tolerance, at any step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Literal

from divergence.numerics import thresholds
from divergence.numerics.formats import format_of
from divergence.numerics.limits import inherited_limit
from divergence.numerics.measure import Difference
from divergence.trace.schema import Stored

Origin = Literal["same", "computed", "unknown", "other data"]


class InputOrigins:
    """A script may also compute an input from earlier outputs, as for a GAN or a sampler. Those do differ."""

    def __init__(self) -> None:
        self._equal_calls: Counter[tuple[Hashable, bool]] = Counter()
        self._computed: set[tuple[Hashable, bool]] = set()

    def start_training_step(self) -> None:
        """After a validation on data, the same model may be run on its own outputs."""
        self._equal_calls = Counter({key: count for key, count in self._equal_calls.items() if not key[1]})

    def origin(
        self, name: Hashable, is_validation: bool, difference: Difference, tensor: Stored, outputs_gap: float
    ) -> Origin:
        """`outputs_gap` is the widest among the outputs that this could have been computed from."""
        key = name, is_validation
        if difference.identical:
            self._equal_calls[key] += outputs_gap > 0
            return "same"
        is_independent = key not in self._computed and self._equal_calls[key] >= thresholds.INDEPENDENT_CALLS
        if is_independent or not format_of(tensor.dtype):
            return "other data"
        # Rounding in the outputs does not make an input larger or smaller as a whole.
        is_rescaled = difference.norm_change > max(difference.gap / 2, thresholds.CLEARLY * outputs_gap)
        is_large = tensor.size >= thresholds.FEW_ELEMENTS
        if difference.gap <= inherited_limit(outputs_gap, thresholds.CARRIED_GAIN) and not (
            is_rescaled and is_large and key not in self._computed
        ):
            self._computed.add(key)
            return "computed"
        return "unknown" if outputs_gap > thresholds.DRIFT_LOST else "other data"
