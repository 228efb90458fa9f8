"""Measures two summaries of a tensor, and holds the same tensor at every step to the rule of drift.py."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from divergence.diagnosis.checks import configuration
from divergence.diagnosis.checks.drift import Drift, Kind
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.numerics import sketch, thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.measure import IDENTICAL, Difference
from divergence.numerics.sketch import Sketch
from divergence.reasons import Reason
from divergence.terms import Phase
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Stored


def numbers(tensor: Stored) -> Sketch:
    return sketch.unpack(tensor.dtype, tensor.sketch or "")


def paired(a: dict[str, Stored], b: dict[str, Stored]) -> list[tuple[str, Stored, Stored]]:
    """By name where both sides have it. If each has as many others, those go in order."""
    mine, theirs = (
        [path for path in own if path not in other and not traits.is_bookkeeping(path)]
        for own, other in ((a, b), (b, a))
    )
    has_one_name = len(mine) < len(a)
    names = dict(zip(theirs, mine)) if len(mine) == len(theirs) or not has_one_name else {}
    return [(path, a[own], b[path]) for path in b if (own := names.get(path, path)) in a]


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


class SummarySeries:
    """What the checks of two scripts' summaries share, and how they write to the ledger of the step at hand.

    If `forms_differ`, the sides are two models or two layouts of ranks, and some of their tensors differ even
    when healthy. Those show in the steps that were judged by layer, and are left out from then on.
    """

    def __init__(self, summary: Summary, forms_differ: bool) -> None:
        self.summary, self.forms_differ, self.drift = summary, forms_differ, Drift()
        self.drift.can_jump = summary.can_jump
        self.dtype = coarsest([summary.dtype, *(side.dtype for side in summary.result.header.sides)])
        self.versions_differ = bool(configuration.other_versions(summary.result.header.sides))
        self.held_until: dict[str, int] = {}  # the kinds that have drifted too far, and their last good step
        self.step, self.ledger = 0, Ledger()
        self.script_line: str | None = None  # that of the latest call
        self.largest_loss = 0.0  # late in a training a loss can be all noise, so this is its scale
        self.is_joined = False  # the sides batch the rows of the step at hand differently
        self._unlike: set[Hashable] = set()
        self._has_jumped = False

    def start(self, step: int) -> None:
        self.step, self.ledger = step, Ledger()

    @property
    def is_explained(self) -> bool:
        """Whether an earlier fault may have set the numbers apart. An allowed one counts for its own step."""
        earlier = (f for f in self.summary.findings + self.ledger.findings if f.step <= self.step)
        return self._has_jumped or any(
            f.step == self.step or f.cause not in self.summary.allow for f in earlier
        )

    def is_comparable(self, series: Hashable) -> bool:
        return series not in self._unlike

    def note_unlike(self, series: Hashable, was_judged: bool) -> None:
        if self.forms_differ and was_judged:
            self._unlike.add(series)

    def jumps(
        self, kind: Kind, series: Hashable, what: str, difference: Difference, was_judged: bool
    ) -> bool:
        """Whether it jumps for no known reason. One that `was_judged` by layer only adds to the drift."""
        limit = self.drift.limit(kind, series, self.dtype)
        doubt = None if difference.identical else self.drift.doubt(kind, series, difference, limit)
        is_jump = doubt in (Gap.NO_CONTROL, Gap.MULTIPLE)
        if is_jump:
            self.note_unlike(series, was_judged)
        if not self.is_comparable(series):
            self.ledger.skip(f"{what} at the later steps", Gap.OTHER_FORM)
            return False
        if math.isfinite(difference.gap):
            self.drift.note(series, difference)
        if doubt is Gap.DRIFTED and not self.is_explained:
            self.held_until.setdefault(kind, max(self.step - 1, 0))
            self.ledger.skip(f"the {kind} from step {self.step} on", doubt)
        return is_jump and not (was_judged or self.is_explained)

    def enter_jump(self, what: str, difference: Difference) -> None:
        """For one whose cause only the layers of this step could show."""
        self._has_jumped = True
        gap = Gap.JOINED_JUMP if self.is_joined else Gap.SUMMARY_JUMP
        self.ledger.skip(f"{what} at step {self.step}", gap, error=difference.gap)
        if not (self.summary.is_blocked or self.is_joined):
            self.summary.unsettled = self.step, 0
            self.summary.light.add((self.step, 0))

    def find(
        self, model: str, phase: Phase, reason: Reason, detail: str, layer: str = "", **fields: Any
    ) -> None:
        found = Finding(layer, 0, phase, reason, self.step, model=model, detail=detail, **fields)
        found.type = "" if layer else model
        found.source = found.script_line = self.script_line
        self.ledger.add([found])
