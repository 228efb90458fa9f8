"""`compare --light` stores one side between the layers, and must judge as if it had stored both."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import divergence
from divergence.trace.writer import Writer
from tests.support import zoo
from tests.support.cases import CASES
from tests.support.faults import PAIR, planted, weight_is


def both_ways(build, **options):
    return [divergence.compare(*build(), output=f"{light}.h5", light=light, **options) for light in (0, 1)]


def assert_alike(full, light):
    assert (light.verdict, light.unchecked, light.notes) == (full.verdict, full.unchecked, full.notes)
    assert (light.outputs, light.first_bits) == (full.outputs, full.first_bits)
    for a, b in zip(full.findings, light.findings, strict=True):
        assert (a.layer, a.reason, a.detail, a.cost, a.fix) == (b.layer, b.reason, b.detail, b.cost, b.fix)
    for a, b in zip(full.rows, light.rows, strict=True):
        assert a == b if a.phase == "forward" else replace(a, ulp=None) == replace(b, ulp=None)


@pytest.mark.parametrize("devices", [f"{PAIR}+sdpa=math", "cpu,cpu+autocast=bfloat16"])
@pytest.mark.parametrize(
    "name",
    ["cnn", "transformer", "padded_encoder", "in_place_on_views", "bias_before_norm", "masks_and_nans"],
)
def test_a_healthy_model_gets_the_same_report(here, name, devices):
    assert_alike(*both_ways(zoo.MODELS[name], devices=devices))


@pytest.mark.parametrize("name", list(CASES)[::3])
def test_a_broken_model_gets_the_same_report(here, name):
    case = CASES[name]
    with case.fault():
        assert_alike(*both_ways(case.build, devices=case.devices))


def test_a_tolerance_holds_between_the_layers_too(here):
    def build():
        torch.manual_seed(5)
        up, down = zoo.Net(lambda _, x: x * 1024), zoo.Net(lambda _, x: x / 1024)
        return zoo.chain(a=nn.Conv1d(8, 8, 3), up=up, down=down), torch.randn(4, 8, 16)

    full, light = both_ways(build, devices=PAIR, atol=1e-5)
    assert_alike(full, light)
    assert [finding.layer for finding in light.findings] == ["up"]


def test_a_fault_that_does_not_come_again_keeps_its_figures(here):
    def compared(light):
        torch.manual_seed(0)
        model = zoo.chain(a=nn.Conv1d(4, 8, 3), b=nn.Conv1d(8, 6, 3), c=nn.Conv1d(6, 4, 3))
        factors = iter([1.01, 1.01])
        with planted("convolution", lambda run, *args: run(*args) * next(factors, 1), weight_is(6, 8, 3)):
            return divergence.compare(model, torch.randn(4, 4, 32), devices=PAIR, output="r.h5", light=light)

    assert_alike(compared(False), compared(True))


def test_it_writes_about_half_as_much(here, monkeypatch):
    def build():
        torch.manual_seed(0)
        layers = (layer for _ in range(12) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()))
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(4, 8, 32, 32)

    written, put = {False: {}, True: {}}, Writer.put

    def counting(self, array, role):
        stored = put(self, array, role)
        written[bool(self.is_light)][stored.ref] = array.data.nbytes
        return stored

    monkeypatch.setattr(Writer, "put", counting)
    assert [result.verdict for result in both_ways(build, devices=PAIR)] == ["rounding"] * 2
    assert sum(written[True].values()) < 0.55 * sum(written[False].values())
