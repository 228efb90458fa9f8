"""Settings, devices and processes."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch import settings
from divergence.spec import SideSpec, parse_pair
from tests.support import zoo

EVERYTHING = "cpu+tf32=on+cudnn=off+benchmark=on+deterministic=on+onednn=off+sdpa=math+fastpath=off+threads=3"


def test_sides_parse_with_awkward_paths():
    a, b = parse_pair("cuda:1+tf32=off,cpu+python=C:\\my+envs, old\\python.exe+threads=2")
    assert (a.device, a.get("tf32")) == ("cuda:1", "off")
    assert (b.get("python"), b.get("threads")) == ("C:\\my+envs, old\\python.exe", "2")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("cpu", "two sides"),
        ("cpu,cpu,cpu", "two sides"),
        ("cpu,cpu+tf32=yes", "on, off, emulate"),
        ("cpu,cpu+fast=on", "fastpath"),
        ("cpu,cpu+threads=0", "count"),
        ("cpu,cpu+threads=1+threads=2", "twice"),
    ],
)
def test_a_bad_side_names_the_remedy(text, hint):
    with pytest.raises(divergence.DivergenceError, match=hint):
        parse_pair(text)


@pytest.mark.parametrize("device", ["cuda:99", "meta", "tpu"])
def test_a_missing_device_names_those_present(device):
    with pytest.raises(divergence.DivergenceError, match="this machine has: cpu"):
        divergence.compare(*zoo.cnn(), devices=["cpu", device])


def test_settings_reach_their_own_side_and_no_other():
    seen = set()

    def forward(self, x):
        seen.add(tuple(settings.read_flags().items()))
        return self.a(x)

    before = settings.read_flags()
    divergence.compare(zoo.Net(forward, a=nn.Linear(4, 4)), torch.randn(2, 4), devices=f"{EVERYTHING},cpu")
    (changed,) = map(dict, seen - {tuple(before.items())})
    assert len(seen) == 2 and settings.read_flags() == before
    assert (changed["threads"], changed["cuda.matmul.fp32_precision"], changed["sdpa.flash"]) == (
        3,
        "tf32",
        False,
    )


@pytest.mark.parametrize("value", ["on", "off"])
def test_tf32_keeps_the_old_and_new_flags_in_step(value):
    with settings.applied(SideSpec.parse(f"cuda+tf32={value}")):
        assert torch.backends.cudnn.allow_tf32 is torch.backends.cuda.matmul.allow_tf32 is (value == "on")
        assert settings.effective(SideSpec("cuda"))["tf32"] == value
    assert settings.effective(SideSpec("cuda"))["tf32"] == "on"  # cuDNN's default


@pytest.mark.parametrize("name", ["cnn", "stateful", "reparametrised", "bilstm"])
@pytest.mark.parametrize("steps", [None, 2])
def test_the_caller_gets_everything_back_as_it_was(name, steps):
    model, batch = zoo.MODELS[name]()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)

    def state():
        tensors = [
            *model.state_dict().values(),
            *(p.grad for p in model.parameters()),
            batch,
            torch.get_rng_state(),
        ]
        modules = [(m.training, sorted(vars(m)), list(map(id, m.parameters()))) for m in model.modules()]
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return [t.tolist() for t in tensors], modules, generators, settings.read_flags(), nn.Module.__call__

    before = state()
    divergence.compare(model, batch, devices="cpu+dtype=float64,cpu+onednn=off", train=True, steps=steps)
    divergence.compare(model, batch, devices="cpu,cpu+onednn=off")
    assert state() == before
    assert getattr(model, "calls", 0) == 0


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_caller_without_gradients_still_gets_the_backward_pass(context):
    model, batch = zoo.cnn()
    with context():
        result = divergence.compare(model, batch, devices="cpu,cpu+onednn=off")
    assert result.exit_status == 0 and any(row.phase == "backward" for row in result.rows)


def test_assert_agree_fails_with_the_report():
    assert divergence.testing.assert_agree(*zoo.cnn(), devices="cpu,cpu").verdict == "identical"
    with pytest.raises(AssertionError, match="stem"):
        divergence.testing.assert_agree(*zoo.cnn(), devices="cpu,cpu+tf32=emulate")


@pytest.mark.parametrize("pair", ["cpu,cpu+isa=default", f"cpu+python={sys.executable}+dtype=bfloat16,cpu"])
def test_a_side_in_another_process_gets_the_first_sides_weights(verdict, here, pair):
    (here / "unseeded.py").write_text(
        "import os, torch\n"
        "def build():\n"
        "    torch.manual_seed(os.getpid())\n"
        "    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)), torch.randn(4, 8)\n"
    )
    status, report = verdict("compare", "unseeded.py:build", "--devices", pair)
    assert (status, report["coverage"]) == (0, 1.0)


def test_a_fault_in_another_process_is_diagnosed_there(verdict):
    _, report = verdict("compare", "tests.support.zoo:cnn", "--devices", "cpu,cpu+hashseed=1+tf32=emulate")
    assert [(f["layer"], f["cause"], f["op"]) for f in report["findings"]] == [
        ("stem", "precision", "convolution")
    ]


def test_an_interpreter_that_is_not_there(verdict, capsys):
    assert verdict("compare", "tests.support.zoo:cnn", "--devices", "cpu,cpu+python=nowhere/python") == (
        2,
        None,
    )
    assert "path of an interpreter" in capsys.readouterr().err
