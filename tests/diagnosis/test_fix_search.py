"""A fix is pasted as the report gives it, and must do what the report says."""

import json

import pytest
import torch
from torch import nn

import divergence
from divergence import demo
from divergence.report import json_report
from tests.support import zoo
from tests.support.cases import CASES
from tests.support.faults import PAIR


def two_overflows():
    def block():
        layers = zoo.chain(up=nn.Linear(32, 64), down=nn.Linear(64, 32), norm=nn.LayerNorm(32))
        layers.up.weight.data *= 400
        layers.down.weight.data *= 400
        return layers

    torch.manual_seed(0)
    model = zoo.chain(embed=nn.Embedding(50, 32), one=block(), two=block(), head=nn.Linear(32, 8))
    return model, torch.randint(50, (4, 12))


def remedies(result):
    return [finding["remedy"] for finding in json.loads(json_report.render(result))["findings"]]


@pytest.mark.parametrize(
    ("build", "how", "layers"),
    [
        (two_overflows, "autocast", ["one.down", "two.down"]),
        (two_overflows, "dtype", ["one.down", "one.norm", "two.down", "two.norm"]),
        (demo.build, "dtype", ["block2.norm2"]),
    ],
)
def test_the_pasted_lines_change_only_the_layers_that_need_it_and_leave_the_stated_error(build, how, layers):
    model, x = build()
    right = model(x)
    remedy = remedies(divergence.compare(model, x, devices=f"cpu,cpu+{how}=float16", backward=False))[0]
    assert sorted(remedy["tried"]["layers"]) == layers
    exec(
        "\n".join(remedy["python"]),
        {"torch": torch, "model": model.half() if how == "dtype" else model, "x": x},
    )
    with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
        fixed = model(x)
    error = float((fixed - right.detach()).norm() / right.detach().norm())
    assert fixed.dtype == torch.float16 and error < 0.01
    assert error == pytest.approx(remedy["tried"]["after"], rel=0.01)


def test_a_flag_is_tried_on_the_whole_model_too():
    with CASES["weight gradient"].fault():
        (remedy,) = remedies(divergence.compare(*zoo.cnn(), devices=PAIR))
    assert remedy["python"] == ["torch.backends.mkldnn.enabled = True"]
    assert (
        remedy["tried"]["of"] == "gradients" and remedy["tried"]["after"] < 1e-5 < remedy["tried"]["before"]
    )


def test_no_lines_are_offered_for_values_that_the_cast_has_already_lost():
    def angles(self, at):
        return (at[:, None].float() * self.inv_freq.float()).cos()

    model = zoo.Net(angles, inv_freq=torch.logspace(0, -2, 16), unused=nn.Linear(1, 1))
    result = divergence.compare(
        model, torch.arange(4000, 4064), devices="cpu,cpu+dtype=bfloat16", backward=False
    )
    (remedy,) = remedies(result)
    assert remedy["python"] == [] and "before you cast the model" in remedy["text"]
