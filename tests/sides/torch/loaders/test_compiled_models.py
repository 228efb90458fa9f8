"""The ways in which a model can arrive compiled. It runs so, and keeps its compiled code."""

import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch import loaders
from tests.support import faults


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Tanh()), nn.Conv2d(6, 2, 1)
        self.act = lambda x: x.sin()

    def forward(self, x):
        return self.head(self.act(self.body(x)))


def doubling(graph, _):
    """A compiler whose work shows in the results."""
    return lambda *args: [2 * tensor for tensor in graph(*args)]


def compiled(how, backend="eager"):
    class Decorated(Net):
        forward = torch.compile(Net.forward, backend=backend)

    model = Decorated() if how == "decorated forward" else Net()
    if how in ("wrapper", "DataParallel"):
        model = torch.compile(model, backend=backend)
    elif how in ("in place", "layer in place"):
        (model if how == "in place" else model.body).compile(backend=backend)
    elif how in ("body", "forward", "act"):
        setattr(model, how, torch.compile(getattr(model, how), backend=backend))
    return nn.DataParallel(model) if how == "DataParallel" else model


WAYS = (
    "wrapper",
    "DataParallel",
    "in place",
    "forward",
    "decorated forward",
    "body",
    "layer in place",
    "act",
)


@pytest.mark.parametrize("how", WAYS)
def test_a_live_model_keeps_its_layer_names_and_is_left_as_it_was(how):
    model, x = compiled(how), torch.randn(2, 3, 4, 4)

    def contents():
        return [(name, layer, dict(vars(layer))) for name, layer in model.named_modules()]

    before = contents()
    with faults.planted("convolution", faults.scaled(1.001), faults.weight_is(6, 3)):
        result = divergence.compare(model, x, devices=faults.PAIR)
    assert [finding.layer for finding in result.findings] == ["body.0"]
    assert contents() == before


@pytest.mark.parametrize("how", WAYS)
def test_the_compiled_code_runs_unless_it_is_turned_off(how, here):
    torch.compiler.reset()
    model, x = compiled(how, doubling), torch.randn(2, 3, 4, 4)
    layers = loaders.from_objects(model, x).layers
    divergence.compare(model, x, devices="cpu,cpu+compile=off", output="r.h5")
    with divergence.open_trace("r.h5") as trace:
        as_it_came, plain = (torch.tensor(trace.tensor("", side=side)) for side in (0, 1))
    assert torch.equal(as_it_came, model(x))
    assert torch.equal(plain, layers["head"](layers["body.0"](x).tanh().sin()))


def test_a_layer_that_is_kept_from_the_compiler_is_not_compiled():
    model = Net()
    model.body = torch.compiler.disable(model.body)
    assert loaders.from_objects(model).anatomy.compiled() == {}
