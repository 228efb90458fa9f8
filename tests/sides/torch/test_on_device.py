"""The kernels that measure a tensor on its device, run here on the CPU, against NumPy's figures."""

import math

import pytest
import torch

from divergence.numerics.measure import IDENTICAL, measure
from divergence.sides.torch import on_device
from divergence.sides.torch.tensors import to_array


def pair(shape=(40, 8, 96), noise=1e-2):
    torch.manual_seed(0)
    a = torch.randn(shape)
    return a, a * (1 + noise * torch.randn(shape))


def one_row(b):
    b[7, 3] *= 1.5


def one_element(b):
    b[-1, -1, -1] += 3


@pytest.mark.parametrize("spoil", [one_row, one_element, lambda b: b.mul_(1.01), torch.relu_])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("bfloat16", "float32"), ("float16", "float16")])
@pytest.mark.parametrize("screens", [(0.0, 0.0), (10.0, 10.0), (math.inf, 0.0)])
def test_the_figures_are_those_of_numpy(spoil, dtypes, screens):
    a, b = pair()
    spoil(b)
    a, b = a.to(getattr(torch, dtypes[0])), b.to(getattr(torch, dtypes[1])).mT.contiguous().mT
    wanted = measure(to_array(a), to_array(b), screen=screens[0], row_screen=screens[1])
    found = on_device.measure(to_array(a), b, *screens)
    for name in ("distance", "scale", "other_scale", "worst", "row", "lean"):
        assert getattr(found, name) == pytest.approx(getattr(wanted, name), rel=1e-3), name


def test_only_equal_bits_are_identical():
    a = pair()[0].relu()
    assert on_device.measure(to_array(a), a.clone(), 0, 0) == IDENTICAL
    assert on_device.measure(to_array(a), torch.where(a == 0, -0.0, a), 0, 0) is None
    assert not on_device.measure(to_array(a.half()), a.half().float(), 0, 0).identical


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e9])
@pytest.mark.parametrize("side", [0, 1])
def test_masks_and_what_is_no_number_are_left_to_numpy(value, side):
    both = pair()
    both[side][20, 1, 5] = value
    assert on_device.measure(to_array(both[0]), both[1], 0, 0) is None


def test_views_that_stand_for_other_values_are_left_to_numpy():
    a, _ = pair()
    for view in (a[:1].expand_as(a), torch.complex(a, a).conj().imag):
        assert on_device.measure(to_array(a), view, 0, 0) is None


def test_values_whose_squares_underflow_are_left_to_numpy():
    a, b = pair()
    assert on_device.measure(to_array(a * 1e-25), b * 1e-25, 0, 0) is None


def test_a_device_that_sees_no_difference_where_there_is_one_is_not_believed(monkeypatch):
    a, b = pair()
    monkeypatch.setattr(torch.Tensor, "__sub__", lambda x, _: torch.zeros_like(x))
    assert on_device.measure(to_array(a), b, 0, 0) is None
