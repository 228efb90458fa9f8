"""A bias's gradient that cancels is judged as a plain sum, and a fault in it is still found."""

import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch.replay.replay import Replay
from divergence.sides.torch.runner import TorchRunner
from tests.support import zoo
from tests.support.cases import answers, places
from tests.support.faults import PAIR, changing, faulty, planted, scaled
from tests.support.ways import compared

BIAS = 2  # among the results of convolution_backward


def normalised(length=16):
    """The norm takes out each channel's mean, so the true gradient of the bias is zero."""
    torch.manual_seed(0)
    model = zoo.chain(conv=nn.Conv1d(16, 16, 3, padding=1), norm=nn.LayerNorm(length))
    return model, torch.randn(4, 16, length)


def test_a_sum_that_cancels_needs_no_replay_and_no_control(monkeypatch):
    monkeypatch.setattr(Replay, "run", lambda *_: pytest.fail("a call was replayed"))
    monkeypatch.setattr(TorchRunner, "control", lambda *_: pytest.fail("the control was run"))
    result = divergence.compare(*normalised(), devices=PAIR)
    (row,) = (row for row in result.rows if (row.layer, row.phase) == ("conv", "backward"))
    assert (result.verdict, result.coverage, row.status) == ("rounding", 1, "rounding")
    assert 0.01 < row.own < row.limit


@pytest.mark.parametrize("way", ["compare", "against"])
@pytest.mark.parametrize("stray", [1e-3, torch.nan])
def test_one_wrong_channel_of_a_sum_that_cancels_is_found(stray, way, tmp_path):
    one_channel = torch.zeros(16).index_fill(0, torch.tensor(5), stray)
    with planted("convolution_backward", changing(lambda gradient: gradient + one_channel, BIAS)):
        result = compared(way, tmp_path, normalised())
    assert [(f.layer, f.phase, f.side) for f in result.findings] == [("conv", "backward", 1)]


@pytest.mark.parametrize("sides", [PAIR, ",".join(PAIR.split(",")[::-1])])
def test_a_slight_fault_in_a_sum_that_does_not_cancel_is_found(sides):
    model, x = normalised()
    with planted("convolution_backward", scaled(1 + 1e-4, BIAS)):
        result = divergence.compare(model[:1], x, devices=sides)
    assert answers(result) == [("conv", "backward", "kernel", "convolution_backward")]


def test_a_right_bias_does_not_excuse_the_weight_beside_it():
    with planted("convolution_backward", scaled(1 + 1e-4, which=1)):
        assert places(divergence.compare(*normalised(), devices=PAIR)) == [("conv", "backward")]


def test_a_hook_that_spoils_the_sum_is_found():
    model, x = normalised()
    model.conv.bias.register_hook(lambda gradient: gradient + 1e-3 * faulty())
    assert divergence.compare(model, x, devices=PAIR).exit_status != 0
