"""Whether two scripts give their models and losses the same data. That needs no tolerance, at any step.

A script may also compute an input from earlier outputs, as for a GAN, a sampler or the next token.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from typing import Literal, NamedTuple

from divergence.diagnosis.checks.inputs import is_the_same_data
from divergence.diagnosis.checks.summaries.series import SummarySeries, apart, paired
from divergence.diagnosis.gaps import Gap
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, inherited_limit
from divergence.numerics.measure import Difference
from divergence.trace import traits
from divergence.trace.schema import Stored

Origin = Literal["same", "computed", "may be computed", "other tokens", "other data"]


class Use(NamedTuple):
    """A call of a model or of a loss function."""

    name: Hashable  # the same for its like at other steps
    is_validation: bool  # it is without gradients in a training, so it gets only what its own step has made
    was_judged: bool  # by layer. Or the forms differ and it is a validation, which ranks may batch in any way
    outputs_gap: float  # the widest among the outputs that its inputs could have been computed from
    continues: bool  # it is given the next tokens


class DataCheck:
    def __init__(self, series: SummarySeries) -> None:
        self._series = series
        self._equal_calls: Counter[tuple[Hashable, bool]] = Counter()  # while the outputs differed
        self._computed: set[tuple[Hashable, bool]] = set()
        # Of the step at hand
        self.has_parted = False  # the scripts went on with other tokens or inputs of their own making
        self._flip_chance = 0.0  # that rounding has flipped any of its tokens, at most

    def start(self, trains: bool) -> None:
        self.has_parted, self._flip_chance = False, 0.0
        if trains:  # after a validation on data, the same model may be run on its own outputs
            self._equal_calls = Counter(
                {key: count for key, count in self._equal_calls.items() if not key[1]}
            )

    def others(
        self, use: Use, role: str, a: dict[str, Stored], b: dict[str, Stored], fed_back: Collection[str]
    ) -> Iterator[tuple[str, Difference]]:
        """The inputs or targets that differ, and that cannot have been computed from earlier outputs."""
        series = self._series
        if use.continues:
            rows = max((tensor.shape[0] for tensor in b.values() if tensor.shape), default=1)
            self._flip_chance += thresholds.TOKEN_FLIP_GAIN * rows * use.outputs_gap
        for path, x, y in () if self.has_parted else paired(a, b):
            if series.versions_differ and traits.is_bookkeeping(path):
                continue  # versions number pads in other ways, and any other change shows in the outputs
            difference, name = apart(x, y), (use.name, role, path)
            is_cast = x.dtype != y.dtype and difference.gap <= Limit.nominal(coarsest([x.dtype, y.dtype])).rel
            is_same = is_cast or (not use.outputs_gap and is_the_same_data(difference, y))
            origin = "same" if is_same else self._origin(use, name, difference, y, path in fed_back)
            if origin in ("other data", "other tokens"):
                series.note_unlike(name, use.was_judged)
            if origin == "same" or not series.is_comparable(name):
                continue
            series.summary.differs = True
            if origin == "computed":
                series.drift.note_kind("inputs", min(difference.gap, 1.0))
            elif origin != "other data":
                self.has_parted = True
                gap = (
                    Gap.OTHER_NEXT_TOKENS
                    if origin == "other tokens" and not series.is_explained
                    else Gap.MAY_BE_COMPUTED
                )
                series.ledger.skip(f"{role} {path} at step {series.step}", gap)
            elif not series.is_explained or (format_of(y.dtype) and not use.was_judged):
                yield path, difference

    def _origin(
        self, use: Use, name: Hashable, difference: Difference, tensor: Stored, is_fed_back: bool
    ) -> Origin:
        key = name, use.is_validation
        if difference.identical:
            self._equal_calls[key] += use.outputs_gap > 0
            return "same"
        if not format_of(tensor.dtype):
            if use.continues and use.outputs_gap:
                return "may be computed" if self._flip_chance >= 1 else "other tokens"
            return "computed" if is_fed_back else "other data"
        is_new = key not in self._computed
        was_data = is_new and self._equal_calls[key] >= thresholds.INDEPENDENT_CALLS
        limit = inherited_limit(use.outputs_gap, thresholds.CARRIED_GAIN)
        limit = min(thresholds.CLEARLY * use.outputs_gap, thresholds.GROSS) if was_data else limit
        # Rounding in the outputs does not make an input larger or smaller as a whole.
        least = use.outputs_gap if was_data else thresholds.CLEARLY * use.outputs_gap
        is_rescaled = difference.norm_change > max(difference.gap / 2, least)
        is_large = tensor.size >= thresholds.FEW_ELEMENTS
        if is_fed_back or (difference.gap <= limit and not (is_new and is_large and is_rescaled)):
            self._computed.add(key)
            return "computed"
        return "may be computed" if use.outputs_gap > thresholds.DRIFT_LOST and not was_data else "other data"
