"""Faults in a layer's own code, which float64 shares, between two traces."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from tests.support import zoo
from tests.support.cases import places
from tests.support.faults import FAULTY, GradientTimes, faulty
from tests.support.ways import WAYS, compared, record

BACKWARD = {
    "flipped behind a ReLU": lambda self, x: GradientTimes.apply(x.relu(), -1.0 if faulty() else 1.0),
    "halved behind a pool": lambda self, x: GradientTimes.apply(F.max_pool1d(x, 3, 1, 1), 1 - faulty() / 2),
    "stray detach": lambda self, x: x + (x.relu().detach() if faulty() else x.relu()),
    "parameter's gradient": lambda self, x: x * GradientTimes.apply(self.gain, 1.01 if faulty() else 1.0),
    "only one side has code": lambda self, x: GradientTimes.apply(x, 2.0) if faulty() else x,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_fault_is_placed(name, way, tmp_path):
    model = zoo.around(BACKWARD[name], gain=nn.Parameter(torch.ones(32)))
    assert places(compared(way, tmp_path, model)) == [("middle", "backward")]


def test_one_wrong_element_is_found(tmp_path):
    error = torch.zeros(64, 16, 512).index_put((torch.tensor(1),) * 3, torch.tensor(2e-3))
    model, _ = zoo.around(lambda self, x: x + error * faulty())
    assert places(compared("diff", tmp_path, (model, torch.randn(64, 16, 512)))) == [("middle", "forward")]


@pytest.mark.parametrize("way", WAYS)
def test_a_channel_of_relus_that_flip_is_rounding(way, tmp_path):
    fused, x = zoo.flipping_relus()
    conv = nn.Conv2d(32, 8, 3, bias=False)
    conv.weight = fused.weight
    assert compared(way, tmp_path, (zoo.chain(conv=conv, act=nn.ReLU()), x)).exit_status == 0


def test_a_backward_fault_in_a_script_is_placed(tmp_path):
    model, x = zoo.around(BACKWARD["flipped behind a ReLU"])
    for name, enabled in (("a.h5", True), ("b.h5", False)):
        with (
            torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None),
            divergence.record(tmp_path / name),
        ):
            model(x).square().mean().backward()
    assert places(divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5")) == [("middle", "backward")]


def test_a_jump_at_a_light_step_is_never_agreement(tmp_path):
    def forward(self, x):
        self.calls += 1
        return x * (3 if faulty() and self.calls > 2 else 1)

    for name, enabled in (("a.h5", True), ("b.h5", False)):
        model, x = zoo.around(forward, calls=0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with (
            torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None),
            divergence.record(tmp_path / name, steps=3),
        ):
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    result = divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5")
    assert result.exit_status and "--full-step 2" in result.next_command


@pytest.mark.parametrize("sides", [("cpu", FAULTY), ("cpu", "cpu+autocast=bfloat16")])
@pytest.mark.parametrize("name", ["cnn", "attention", "bias_before_norm", "experts", "transformer"])
def test_healthy_light_traces_agree(name, sides, tmp_path):
    for path, side in zip(("a.h5", "b.h5"), sides):
        record(tmp_path / path, *zoo.MODELS[name](), side, light=True, train=True)
    assert divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5").exit_status == 0


def train(path, model, x, enabled, kind=torch.optim.SGD, before_step=lambda model: None, validate=False):
    optimizer = kind(model.parameters(), lr=0.01)
    with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None), divergence.record(path, steps=4):
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            before_step(model)
            optimizer.step()
            if validate:
                with torch.no_grad():
                    model(x)
    return path


def test_a_threshold_in_a_layer_does_not_excuse_a_gross_jump(tmp_path):
    def forward(self, x):
        self.calls += 1
        return x * (x > 0) * (2 if faulty() and self.calls > 2 else 1)

    a, b = (train(tmp_path / f"{on}.h5", *zoo.around(forward, calls=0), on) for on in (True, False))
    assert divergence.diff(a, b).exit_status != 0


def test_one_small_weight_that_moves_the_other_way_is_found(tmp_path):
    a = train(tmp_path / "a.h5", *zoo.cnn(), True, torch.optim.Adam)
    b = train(
        tmp_path / "b.h5", *zoo.cnn(), False, torch.optim.Adam, lambda model: model.head.bias.grad.neg_()
    )
    assert "head.bias" in divergence.diff(a, b).findings[0].detail


def test_a_validation_call_is_a_step_with_no_backward_pass(tmp_path):
    a, b = (train(tmp_path / f"{on}.h5", *zoo.cnn(), on, validate=True) for on in (True, False))
    assert divergence.diff(a, b).exit_status == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_detach_is_blamed_on_the_layer_that_does_it(way, tmp_path):
    result = compared(way, tmp_path, zoo.around(lambda self, x: x.detach() if faulty() else x * 1))
    assert [(finding.layer, finding.cause) for finding in result.findings] == [("middle", "code")]


@pytest.mark.parametrize("way", WAYS)
def test_whole_numbers_have_no_rounding(way, tmp_path):
    model = zoo.Net(lambda self, x: (x * 2, torch.tensor([10**9 + faulty()])))
    assert places(compared(way, tmp_path, (model, torch.ones(2)))) == [("", "forward")]
