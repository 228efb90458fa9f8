"""Measures two summaries of a tensor, and holds the same tensor of step after step to the rule of drift.py."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from divergence.diagnosis.checks.drift import Drift, Kind
from divergence.diagnosis.gaps import Gap
from divergence.numerics import sketch, thresholds
from divergence.numerics.formats import format_of
from divergence.numerics.measure import IDENTICAL, Difference
from divergence.numerics.sketch import Sketch
from divergence.trace.schema import Stored


def numbers(tensor: Stored) -> Sketch:
    return sketch.unpack(tensor.dtype, tensor.sketch or "")


def apart(a: Stored, b: Stored) -> Difference:
    """Each machine makes the sketch with its own kernels, so even equal tensors' are not quite the same.

    Only their checksums can then say that they are equal.
    """
    if a.size != b.size or (format_of(a.dtype) is None) != (format_of(b.dtype) is None):
        return Difference(mismatched=True)
    difference = sketch.estimate(numbers(a), numbers(b))
    resolution = thresholds.SUMMARY_RESOLUTION if a.checksum else 0.0
    if a.checksum == b.checksum and difference.gap <= resolution:
        return replace(IDENTICAL, scale=difference.scale, other_scale=difference.scale)
    # The norms are exact, and two tensors are at least as far apart as those.
    return replace(
        difference, distance=max(difference.distance, abs(difference.scale - difference.other_scale))
    )


class Series:
    """Where the sides' forms differ, as between layouts of ranks, some tensors are not alike even when healthy.

    Those show themselves in the steps that were judged by layer, and are left out from then on.
    """

    def __init__(self, forms_differ: bool) -> None:
        self.drift, self.forms_differ = Drift(), forms_differ
        self.held_until: dict[str, int] = {}  # the kinds that have drifted too far, and their last good step
        self._unlike: set[Hashable] = set()

    def is_comparable(self, series: Hashable, is_alike: bool, was_judged: bool) -> bool:
        if self.forms_differ and was_judged and not is_alike:
            self._unlike.add(series)
        return series not in self._unlike

    def doubt(
        self,
        kind: Kind,
        series: Hashable,
        difference: Difference,
        dtype: str | None,
        step: int,
        was_judged: bool,
    ) -> Gap | None:
        """None if it is no jump. One that `was_judged` elsewhere only shows how far the sides have come."""
        limit = self.drift.limit(kind, series, dtype)
        doubt = None if difference.identical else self.drift.doubt(kind, series, difference, limit)
        if not self.is_comparable(series, doubt in (None, Gap.DRIFTED), was_judged):
            return Gap.OTHER_FORM
        if doubt is Gap.DRIFTED:
            self.held_until.setdefault(kind, max(step - 1, 0))
        if math.isfinite(difference.gap):
            self.drift.note(series, difference)
        return None if was_judged and doubt is not Gap.DRIFTED else doubt
