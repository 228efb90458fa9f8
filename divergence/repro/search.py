"""Looks for seeded, smaller inputs that fail in the way that the real ones do."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from divergence.repro import script
from divergence.repro.case import Case
from divergence.repro.script import Draw
from divergence.repro.trials import TrialFailed, Trials
from divergence.trace.schema import is_fused

_DRAWS = [Draw(seed, within_bounds) for seed in range(3) for within_bounds in (False, True)]
_MARGIN = 4.0  # times the limit, so that another machine's rounding cannot decide the outcome
_SECONDS = 30.0  # for shrinking
_LARGEST_WINDOW = 7  # a trailing size up to this is probably a convolution's window


@dataclass(frozen=True)
class Failure:
    """An error, and the most that rounding explains for the very same inputs."""

    error: float
    limit: float

    def resembles(self, real: Failure) -> bool:
        """Whether it is the same kind of failure, and clearly beyond rounding."""
        if not real.limit:
            return self.error > 0
        margin = min(_MARGIN, max(1.0, real.error / real.limit / 2))
        return math.isinf(self.error) == math.isinf(real.error) and self.error > margin * self.limit


def _fails(trials: Trials, case: Case, draw: Draw, real: Failure) -> bool:
    try:
        return Failure(*trials.check(script.render(case, draw))).resembles(real)
    except TrialFailed:  # sizes or values that the op does not take
        return False


def stand_in(trials: Trials, case: Case, real: Failure) -> tuple[Case, Draw] | None:
    """The smallest synthetic case found, or None if only the real tensors fail."""
    draw = next((draw for draw in _DRAWS if _fails(trials, case, draw, real)), None)
    if draw is None:
        return None
    deadline = time.monotonic() + _SECONDS
    while True:
        smaller = (case.resized(sizes) for sizes in _halvings(case) if time.monotonic() < deadline)
        found = next((candidate for candidate in smaller if _fails(trials, candidate, draw, real)), None)
        if found is None:
            return case, draw
        case = found


def _halvings(case: Case) -> list[dict[int, int]]:
    """Changes of size to try, the boldest first."""
    if case.op.overlap:
        return []  # other sizes would overlap in another way
    if case.op.varies or (is_fused(case.name) and "scaled_dot_product" not in case.name):
        return []  # a race needs its size; a whole layer's sizes are multiples of each other
    shapes = [operand.layout.shape for operand in case.operands]
    if indices := [operand.layout.shape for operand in case.operands if operand.is_index]:
        # Some kernels trust their indices, so nothing shrinks but the batch.
        inner = {size for shape in shapes for size in shape[1:]}
        groups = [{shape[0]} - inner for shape in indices if shape]
    else:
        groups = [{size} for size in sorted({size for shape in shapes for size in shape})]
        groups.append({size for shape in shapes for size in shape[2:] if size > _LARGEST_WINDOW})
    changes = [{size: (size + 1) // 2 for size in group if size > 2} for group in groups]
    return sorted(filter(None, changes), key=lambda sizes: case.resized(sizes).elements)
