"""Weights as a trace holds them, and the check of an optimizer's update."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from divergence.numerics import sketch, thresholds
from divergence.numerics.formats import Array, format_of
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.terms import Role
from divergence.trace.schema import Check, Stored


def fingerprint(array: Array) -> Stored:
    """Hashes and a sketch, for a machine that cannot see the values."""
    return Stored(
        array.dtype,
        array.shape,
        sketch.checksum(array),
        sketch=sketch.sketch(array),
        sha256=sketch.sha256(array),
        fits=sketch.narrowest(array),
    )


class Sketcher:
    """A store that keeps nothing but sketches."""

    def put(self, array: Array, role: Role) -> Stored:
        whole, bulk = sketch.sketches(array)
        return Stored(array.dtype, array.shape, sketch.checksum(array), sketch=whole, bulk=bulk)

    def get(self, stored: Stored) -> Array:
        raise NotImplementedError("a sketch cannot be read back")


def check_update(old: Array, update: np.ndarray, expected: np.ndarray, roundings: int) -> Check:
    """Judge the update, not the weights. Each write to a weight may round by half an ULP, and no more."""
    f = format_of(old.dtype)
    assert f is not None
    before = old.wide()
    with np.errstate(all="ignore"):
        slack = 0.5 * roundings * f.spacing(np.maximum(np.abs(before), np.abs(before + expected)))
        unexplained = update - np.clip(update - expected, -slack, slack)
    error = measure(Array.of(expected), Array.of(unexplained))
    rel = max(
        2 * Limit.nominal(f.name).rel,
        thresholds.UPDATE_FLOAT32 if f.mantissa == 23 else thresholds.UPDATE_FLOAT64,
    )
    limit = Limit(rel, thresholds.UPDATE_WORST_ELEMENT * rel, math.inf, math.inf)
    error = replace(error, identical=False, scale=error.scale or float(np.linalg.norm(expected)))
    return Check(error, limit, _applied(update, expected))


def _applied(update: np.ndarray, expected: np.ndarray) -> float:
    """The slope of an update over the one that was meant. Rounding to nearest keeps that at 1 on average."""
    with np.errstate(all="ignore"):
        slope = float(np.vdot(expected, update).real / np.vdot(expected, expected).real)
    return round(slope, 3) if math.isfinite(slope) else 1.0
