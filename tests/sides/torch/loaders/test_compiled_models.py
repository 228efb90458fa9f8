"""Compiled code is bypassed, the result says so, and the model keeps it."""

import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch import loaders
from divergence.spec import Source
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


WAYS = {
    **dict.fromkeys(
        ("wrapper", "DataParallel", "in place", "forward", "decorated forward"), "the whole model"
    ),
    **dict.fromkeys(("body", "layer in place"), "layer 'body'"),
    "act": "'act'",
}


@pytest.mark.parametrize("how", WAYS)
def test_a_live_model_runs_uncompiled_with_a_note_and_is_left_as_it_was(how):
    model, x = compiled(how), torch.randn(2, 3, 4, 4)

    def contents():
        return [(name, layer, dict(vars(layer))) for name, layer in model.named_modules()]

    before = contents()
    with faults.planted("convolution", faults.scaled(1.001), faults.weight_is(6, 3)):
        result = divergence.compare(model, x, devices=faults.PAIR)
    assert [finding.layer for finding in result.findings] == ["body.0"]
    assert any(f"{WAYS[how]} ran uncompiled" in note for note in result.header.notes)
    assert contents() == before


@pytest.mark.parametrize("how", WAYS)
def test_the_compiled_code_runs_only_outside_the_comparison(how):
    torch.compiler.reset()
    model, x = compiled(how, doubling), torch.randn(2, 3, 4, 4)
    subject = loaders.from_objects(model, x)
    with subject.anatomy.scope(torch.device("cpu")):
        plain = subject.model(x)
    layers = subject.layers
    assert torch.equal(plain, layers["head"](layers["body.0"](x).tanh().sin()))
    if how != "layer in place":  # torch compiles nothing for its own containers in this way
        assert not torch.equal(model(x), plain)


def test_a_model_from_code_gets_the_note_each_time(here):
    (here / "net.py").write_text(f"from {__name__} import compiled\nmodel = compiled('body')")
    for _ in range(2):
        subject = loaders.load(Source("net.py:model"))
        assert list(subject.layers) == ["", "body", "body.0", "body.1", "head"]
        assert subject.notes == [
            "torch.compile was bypassed: layer 'body' ran uncompiled, so the compiled code was not compared."
        ]


def test_a_model_with_nothing_compiled_gets_no_note():
    model = Net()
    model.body = torch.compiler.disable(model.body)
    assert loaders.from_objects(model).notes == []
