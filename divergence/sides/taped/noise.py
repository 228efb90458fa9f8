"""Rounding noise for a call whose single ops cannot be reached."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from divergence.numerics import seeded
from divergence.numerics.formats import FORMATS, MASK, Array, coarsest, format_of
from divergence.numerics.limits import control_noise, kink_noise
from divergence.numerics.sketch import checksum
from divergence.sides.sinks import HANDED_ON, Guide, Measurer, OnHost, Passing
from divergence.sides.taped.program import Values
from divergence.trace.schema import Entry, Recording, is_kink

_PROBE = 2.0**-40  # moves every rounding in float64, while its square is lost in them
_NOT_FLOAT64 = 2.0**-36  # a response above this is a jump, or the rounding of a narrower dtype
_SHORT_SUMS = 4  # 16-bit kernels sum in float32, so they lose less than float64 does, in their own units


def is_exact(array: Array) -> bool:
    """Positions, counts and masks are, also where they are held as floats."""
    return not format_of(array.dtype) or np.array_equal(array.values(), array.values().round())


def jittered(array: Array, size: float, key: str, dtype: str | None = None) -> Array:
    """Each value moved by up to `size` of itself. Equal tensors move alike, since they may cancel exactly."""
    if is_exact(array):
        return array
    old = array.wide()
    with np.errstate(all="ignore"):
        new = old * (1 + size * (2 * seeded.uniform(key + checksum(array), array.shape).astype(float) - 1))
        if np.abs(old).max() <= 1 and not np.iscomplexobj(old):
            new = new.clip(-1, 1)  # a probability stays one
        return Array.rounded(np.where(old.real > -MASK, new, old), dtype or array.dtype)


def with_noise(
    run: Callable[[Values], Values], given: Values, dtype: str, amplitude: float, seed: int
) -> Values:
    """What `run`, which computes in float64, might give in `dtype`. With no amplitude, only a lean."""
    f = FORMATS[dtype]
    size = amplitude * max(f.unit, 2.0**-52)

    def moved(values: Values, size: float, key: str) -> Values:
        return {
            slot: array if slot.role == "draw" else jittered(array, size, f"{key} {seed}")
            for slot, array in values.items()
        }

    if not amplitude:
        return _leaning(run(_leaning(given, f.unit)), 2 * f.unit)
    results = moved(run(moved(given, size, "operands")), size, "results")
    # Its inner ops round too. In float64, that is all that is left of a second difference.
    above, middle, below = (run(moved(given, step, "probe")) for step in (_PROBE, 0, -_PROBE))
    gain = size / FORMATS["float64"].unit / math.sqrt(6) / (_SHORT_SUMS if f.mantissa < 23 else 1)
    scale = max(map(_size, middle.values()), default=0.0)  # a result that is truly zero has none of its own
    for slot, result in results.items():
        probes = [each[slot] for each in (above, middle, below) if slot in each]
        if len(probes) == 3 and all((p.dtype, p.shape) == ("float64", result.shape) for p in probes):
            results[slot] = Array.of(
                result.values() + gain * _inner_rounding(scale, *(p.data for p in probes))
            )
    return results


def _leaning(values: Values, size: float) -> Values:
    """A constant inside the call may be rounded, which scales all that it touches."""
    return {
        slot: array
        if is_exact(array) or slot.role == "draw"
        else Array.rounded(array.wide() * (1 + size), array.dtype)
        for slot, array in values.items()
    }


def _size(array: Array) -> float:
    """The root mean square, without inf, NaN and masks."""
    values = array.wide().real if format_of(array.dtype) else np.zeros(0)
    usual = values[(values > -MASK) & (values < np.inf)]
    return float(np.linalg.norm(usual)) / math.sqrt(usual.size or 1)


def _inner_rounding(scale: float, above: np.ndarray, middle: np.ndarray, below: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        noise = (above - middle) + (below - middle)
        return np.where(np.abs(noise) <= _NOT_FLOAT64 * scale, noise, 0.0)


class Control(Measurer):
    """The rounding control: runs free, and moves what each call makes as other sound kernels might."""

    def __init__(self, guide: Guide, everywhere: bool, dtype: str | None, step: int) -> None:
        super().__init__(guide, everywhere)
        self._dtype, self._key = dtype, f"control {step}"
        self._latest: Array | None = None
        self._behind_kinks: set[int | None] = set()  # points

    def jitter(self, array: Array, behind_kink: bool = False) -> Array:
        if is_exact(array):
            return array
        size = control_noise(coarsest([self._dtype, array.dtype]))
        if behind_kink:
            magnitudes = np.abs(array.wide())
            size = kink_noise(size, float(magnitudes.max()), float(np.linalg.norm(magnitudes)))
        return jittered(array, size, self._key)

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        if entry.alias_of is not None and entry.role in HANDED_ON:
            return self._latest  # the tape hands a gradient on here, right after the call that made it
        if entry.role in ("draw", "upstream") or entry.alias_of is not None:
            return super().take(entry, tensor, recording)
        if entry.role == "grad" and any(map(is_kink, recording.calls[entry.owner].ops)):
            self._behind_kinks.add(entry.point)
        is_gradient = entry.role in ("grad", "param_grad")
        moved = self._latest = self.jitter(tensor.host(), is_gradient and entry.point in self._behind_kinks)
        super().take(entry, OnHost(moved), recording)
        return moved
