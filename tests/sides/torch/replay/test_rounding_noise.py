"""The control's noise reaches every element, by no more than its size, and leaves exact values alone."""

import pytest
import torch

from divergence.numerics.limits import control_noise
from divergence.sides.torch.replay.rounding_noise import RoundingNoise


@pytest.mark.parametrize("shape", [(30, 40), (500, 450)])  # the pool of random numbers has 100,003
@pytest.mark.parametrize("transposed", [False, True])
def test_every_element_moves_and_none_too_far(shape, transposed):
    before = torch.rand(shape, dtype=torch.float64) + 2
    before = before.T if transposed else before
    tensor = before.clone()
    RoundingNoise("float32", 0).jitter(tensor)
    moved = (tensor / before - 1).abs() / control_noise("float32")
    assert tensor.stride() == before.stride() and moved.min() > 0 and 0.9 < moved.max() <= 1


def test_whole_numbers_stay_unless_one_far_in_is_not_whole():
    whole = torch.arange(50_000.0)
    assert torch.equal(RoundingNoise("float32", 0).jitter(whole.clone()), whole)
    whole[-1] = 0.5
    assert not torch.equal(RoundingNoise("float32", 0).jitter(whole.clone()), whole)


def test_masks_stay_and_probabilities_stay_under_one():
    masked = RoundingNoise("float32", 0).jitter(torch.tensor([-1e9, 0.3]).repeat(100))
    assert (masked[::2] == -1e9).all() and (masked[1::2] != 0.3).any()
    assert RoundingNoise("float32", 0).jitter(torch.tensor([1.0, 0.3]).repeat(100)).max() == 1
