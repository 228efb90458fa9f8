"""What a ticket says about a side and about the model's code."""

import functools

import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch import settings
from divergence.sides.torch.capture.sources import definition
from divergence.spec import SideSpec


def test_the_libraries_that_define_the_model_are_named():
    transformers = pytest.importorskip("transformers")
    model = nn.Sequential(transformers.activations.NewGELUActivation(), nn.Linear(4, 4))
    side = divergence.compare(model, torch.ones(2, 4), devices="cpu,cpu").header.sides[0]
    assert side.environment["transformers"] == transformers.__version__ and "tests" not in side.environment


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "off"), ((8, 0), "on")])
def test_tf32_is_on_only_where_the_card_has_it(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert settings.effective(SideSpec("cuda"))["tf32"] == expected


def _bare(function):
    return lambda *args: function(*args)


def _wrapping(function):
    return functools.wraps(function)(_bare(function))


@pytest.mark.parametrize("decorator", [_bare, _wrapping, torch.no_grad()])
def test_the_source_is_the_def_and_not_a_decorator(decorator):
    class Layer(nn.Module):
        @decorator
        def forward(self, x):
            return x

    class Heir(Layer):
        pass

    assert definition(Layer).endswith("def forward(self, x)") and definition(Heir) == definition(Layer)
