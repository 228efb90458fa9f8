import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divergence.numerics import sketch
from divergence.numerics.formats import FORMATS, Array, decode, encode
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.numerics.pattern import pattern
from divergence.numerics.ulp import CHUNK, ulp_summary
from divergence.sides.torch.tensors import from_array, to_array

WIDTHS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16}


@st.composite
def numbers(draw):
    """Any float of any format, by its bits, with the edges of the range drawn often."""
    name = draw(st.sampled_from(list(WIDTHS)))
    width, mantissa = WIDTHS[name], FORMATS[name].mantissa
    infinity = (1 << (width - 1)) - (1 << mantissa)
    near = st.sampled_from([0, 1 << mantissa, infinity]).flatmap(
        lambda edge: st.integers(max(edge - 5, 0), min(edge + 5, infinity))
    )
    bits = draw(near | st.integers(0, infinity)) + (draw(st.booleans()) << (width - 1))
    return torch.from_numpy(np.array([bits], f"u{width // 8}").view(f"i{width // 8}")).view(
        getattr(torch, name)
    )


def ulps(a, b):
    return ulp_summary(to_array(a), to_array(b)).max


@given(numbers(), st.integers(0, 12), st.sampled_from([-math.inf, math.inf]))
def test_ulp_counts_the_steps_of_nextafter(start, steps, direction):
    value, taken = start, 0
    while taken < steps and value.item() != direction:
        value, taken = torch.nextafter(value, torch.full_like(value, direction)), taken + 1
    assert ulps(start, value) == ulps(value, start) == taken


@given(numbers())
def test_nan_equals_nan_and_disagrees_with_every_number(value):
    nan = torch.full_like(value, torch.nan)
    assert ulps(nan, -nan) == 0
    assert measure(to_array(nan), to_array(-nan)).rel == 0
    assert measure(to_array(value), to_array(nan)).nonfinite == 1


@pytest.mark.parametrize("name", WIDTHS)
def test_the_whole_range_does_not_overflow(name):
    ends = torch.tensor([-torch.inf, torch.inf], dtype=getattr(torch, name))
    assert ulps(ends, -ends) == 2 * ((1 << (WIDTHS[name] - 1)) - (1 << FORMATS[name].mantissa))
    assert ulps(torch.zeros_like(ends), -torch.zeros_like(ends)) == 0


@given(st.lists(st.integers(0, 2**30) | st.integers(0, 2000), min_size=1, max_size=300))
@pytest.mark.parametrize("least_size", [1, CHUNK // 4])  # few are sorted, and many are counted in bins
def test_percentiles_are_exact(least_size, distances):
    distances = distances * math.ceil(least_size / len(distances))
    moved = np.array(distances, np.uint32).view(np.float32)
    found, ordered = ulp_summary(Array.of(np.zeros_like(moved)), Array.of(moved)), sorted(distances)
    ranks = [math.ceil(share * len(ordered)) - 1 for share in (0.5, 0.99, 1)]
    assert [found.median, found.p99, found.max] == [ordered[rank] for rank in ranks]
    assert sum(found.histogram) == len(distances)
    octaves = np.bincount([each.bit_length() for each in distances]).tolist()
    assert list(found.histogram[:25]) == octaves[:25]  # above 2**24, the bins' edges are rounded


def test_complex_numbers_count_each_part():
    a = torch.tensor([1 + 1j], dtype=torch.complex64)
    assert ulps(a, torch.complex(a.real, a.imag + 3 * 2.0**-23)) == 3


@given(numbers(), st.sampled_from(["bfloat16", "float16"]))
def test_mixed_formats_are_measured_in_the_coarser(value, coarse):
    if value.dtype == torch.float32:
        assert ulps(value, value.to(getattr(torch, coarse))) == 0
    else:
        assert ulps(value, value.double()) == 0


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_matches_torch(name):
    bits = np.arange(256, dtype=np.uint8)
    values = decode(name, bits)
    np.testing.assert_array_equal(values, from_array(Array(name, bits)).float().numpy())
    np.testing.assert_array_equal(encode(name, values)[~np.isnan(values)], bits[~np.isnan(values)])


@pytest.mark.parametrize("scale", [1e-40, 1e-25, 1.0, 1e30])
def test_relative_error_has_no_absolute_floor(scale):
    a = (np.random.default_rng(0).standard_normal(3 * CHUNK + 5) * scale).astype(np.float32)
    assert measure(Array.of(a), Array.of(-a)).rel == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
def test_a_mask_does_not_hide_an_error_beside_it(mask):
    a, b = np.array([1, mask, 1], np.float32), np.array([1.001, mask, 1.001], np.float32)
    assert measure(Array.of(a), Array.of(b)).rel == pytest.approx(1e-3, rel=1e-3)


def test_one_wrong_element_in_the_last_chunk_is_found_and_placed():
    a = np.ones((3, CHUNK + 1), np.float32)
    b = a.copy()
    b[2, -1] = 1.001
    difference, limit = measure(Array.of(a), Array.of(b)), Limit.nominal("float32")
    assert difference.rel < limit.rel and not limit.admits(difference)
    assert pattern(Array.of(a), Array.of(b), difference, limit).text == f"one element, at [2, {CHUNK}]"


def test_large_integers_are_told_apart():
    a = np.array([2**62], np.int64)
    assert measure(Array.of(a), Array.of(a + 1)).rel > 0


@pytest.mark.parametrize(
    "change", [np.negative, np.transpose, lambda x: x * 1.0002, lambda x: np.roll(x, 256)]
)
def test_sketches_estimate_what_a_norm_would_miss(change):
    a = np.random.default_rng(0).standard_normal((300, 300)).astype(np.float32)
    arrays = Array.of(a), Array.of(change(a))
    estimate = sketch.estimate(*(sketch.unpack("float32", sketch.sketch(array)) for array in arrays))
    assert estimate.estimated
    assert 0.5 < estimate.rel / measure(*arrays).rel < 2
