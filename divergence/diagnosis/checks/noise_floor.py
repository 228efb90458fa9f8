"""One call in float64, and how far rounding alone can move its results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from divergence.errors import ReplayError
from divergence.numerics import thresholds
from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit, control_margin, floors, noise_samples, output_limit
from divergence.numerics.measure import Difference, measure
from divergence.sides.base import Pass
from divergence.spec import Variant
from divergence.terms import CallKey, Slot

Values = dict[Slot, Array]


def _loud(dtype: str) -> tuple[float, float]:
    """Louder noise and its mirror image between them trip every jump that real rounding could."""
    loud = max(2.0, floors(dtype) / 16)
    return loud, -loud


def _apart(a: Values, b: Values, slots: Iterable[Slot]) -> dict[Slot, Difference]:
    return {slot: measure(a[slot], b[slot]) if slot in a and slot in b else Difference() for slot in slots}


def _require_repeats(first: Values, second: Values, limits: Mapping[Slot, Limit]) -> None:
    """A call that changes by itself, as with a counter that we cannot rewind, would pass for a noisy one."""
    if any(moved.rel > limits[slot].rel / 1024 for slot, moved in _apart(first, second, limits).items()):
        raise ReplayError("it gives another result each time")


class NoiseFloor:
    """Raises ReplayError if the call cannot be run on its own in float64."""

    def __init__(self, done: Pass, key: CallKey, backward: bool) -> None:
        self._done, self._key, self._backward = done, key, backward
        self.truth: Values = done.replay(key, backward, Variant(reference=True))

    def noisy(self, dtype: str, amplitude: float = 1.0, seed: int = 0) -> Values:
        variant = Variant(reference=True, noise=dtype, amplitude=amplitude, seed=seed)
        return self._done.replay(self._key, self._backward, variant)

    def size_change(self, slot: Slot, dtype: str) -> int:
        """The most by which noise changes how many elements a result has."""
        runs = (self.noisy(dtype, amplitude) for amplitude in (1.0, *_loud(dtype)))
        return max(
            abs(values[slot].data.size - self.truth[slot].data.size) if slot in values else 0
            for values in runs
        )

    def limits(
        self,
        differences: Mapping[Slot, Difference],
        dtypes: Mapping[Slot, str],
        kinks: bool,
        alike: bool = False,
    ) -> dict[Slot, Limit]:
        """A multiple of each result's noise floor in its dtype. `alike` sides both round to float32."""
        limits: dict[Slot, Limit] = {}
        for dtype in sorted({dtypes[slot] for slot in differences if slot in self.truth}):
            group = {s: d for s, d in differences.items() if s in self.truth and dtypes[s] == dtype}
            limits.update(self._limits(group, dtype, kinks, alike and dtype == "float32"))
        return limits

    def _limits(
        self, differences: dict[Slot, Difference], dtype: str, kinks: bool, alike: bool
    ) -> dict[Slot, Limit]:
        def floor(a: Values, b: Values) -> dict[Slot, Limit]:
            return {slot: Limit.of_floor(d, dtype) for slot, d in _apart(a, b, differences).items()}

        def over() -> list[Slot]:
            return [slot for slot, difference in differences.items() if not limits[slot].admits(difference)]

        first = self.noisy(dtype)
        limits = floor(self.truth, first)
        if any(limit.rel > output_limit(dtype) for limit in limits.values()):
            _require_repeats(
                self.truth, self._done.replay(self._key, self._backward, Variant(reference=True)), limits
            )
        # What both sides lose alike, such as scores that a mask of -1e9 swallows, cannot set them apart.
        base = first if alike and any(limit.rel > 1 for limit in limits.values()) else self.truth
        if kinks or base is first:  # and one jump in the noise would inflate the floor
            calmer = floor(base, self.noisy(dtype, seed=1))
            limits = {slot: limit & calmer[slot] for slot, limit in limits.items()}
        limits = {slot: limit | Limit.nominal(dtype) for slot, limit in limits.items()}
        for seed in range(1, max(noise_samples(self.truth[slot].data.size) for slot in differences)):
            if small := [slot for slot in over() if seed < noise_samples(self.truth[slot].data.size)]:
                again = floor(base, self.noisy(dtype, seed=seed + 1))
                limits.update({slot: limits[slot] | again[slot] for slot in small})
        for amplitude in _loud(dtype) if kinks else ():
            if over():
                jumps = _apart(base, self.noisy(dtype, amplitude), differences)
                limits = {
                    slot: limit | Limit.of_noise(jumps[slot]) * thresholds.TRIPPED_JUMPS
                    for slot, limit in limits.items()
                }
        self._allow_for_constants(limits, {slot: differences[slot] for slot in over()}, dtype)
        return limits

    def _allow_for_constants(
        self, limits: dict[Slot, Limit], over: dict[Slot, Difference], dtype: str
    ) -> None:
        """A constant that is rounded makes every element lean one way, which noise would average out."""
        if leaning := [slot for slot, difference in over.items() if difference.lean > limits[slot].lean]:
            for slot, rounded in _apart(self.truth, self.noisy(dtype, amplitude=0), leaning).items():
                lean = limits[slot].lean + thresholds.LEAN_OF_CONSTANTS * rounded.lean
                limits[slot] = replace(limits[slot], lean=lean)


def limits_without_float64(
    done: Pass, key: CallKey, backward: bool, dtypes: Mapping[Slot, str]
) -> dict[Slot, Limit]:
    """For a call that float64 cannot run: how far noise moves it on its own side. Raises ReplayError."""
    plain, limits = done.replay(key, backward), {}
    for dtype in sorted(set(dtypes.values())):
        noisy = done.replay(key, backward, Variant(noise=dtype))
        for slot, moved in _apart(
            plain, noisy, (s for s in dtypes if dtypes[s] == dtype and s in plain)
        ).items():
            limits[slot] = Limit.nominal(dtype) | Limit.of_noise(moved) * control_margin(
                plain[slot].data.size
            )
    _require_repeats(plain, done.replay(key, backward), limits)
    return limits
