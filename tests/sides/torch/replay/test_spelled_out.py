"""The references that share no kernel with an op."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from divergence.sides.torch.replay.spelled_out import spelled_out

aten = torch.ops.aten


@settings(max_examples=40)
@given(*(st.integers(low, high) for low, high in [(1, 3), (1, 2), (1, 3), (0, 2), (1, 2), (1, 3)]))
def test_a_convolution_by_its_taps_is_torchs(rank, groups, stride, padding, dilation, size):
    x = torch.randn(2, 4, *[7] * rank, dtype=torch.float64)
    weight, bias = torch.randn(6, 4 // groups, *[size] * rank).double(), torch.randn(6).double()
    geometry = [stride] * rank, [padding] * rank, [dilation] * rank, False, [0] * rank, groups
    y = aten.convolution.default(x, weight, bias, *geometry)
    torch.testing.assert_close(spelled_out(aten.convolution.default, (x, weight, bias, *geometry), {}), y)
    given = torch.randn_like(y), x, weight, [6], *geometry, [True] * 3
    op = aten.convolution_backward.default
    torch.testing.assert_close(spelled_out(op, given, {}), op(*given))


@pytest.mark.parametrize("op", [aten.erfinv.default, aten.cumprod.default])
def test_a_decomposition_never_comes_down_to_the_op_itself(op):
    x = torch.randn(5).double()
    arguments = (x, 0) if op is aten.cumprod.default else (x,)
    result = spelled_out(op, arguments, {})
    assert (result is None) == (op is aten.erfinv.default)
