"""TorchScript and torch.export models, rebuilt as Python modules."""

import json
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import divergence
from divergence.sides.torch import loaders
from divergence.spec import Source
from tests.support import faults

pytestmark = pytest.mark.filterwarnings("ignore")


class Pair(NamedTuple):
    hidden: torch.Tensor
    pooled: torch.Tensor


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(30, 8), nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.act, self.out = nn.Tanh(), nn.Linear(8, 30, bias=False)
        self.out.weight = self.embed.weight
        self.scale = torch.linspace(1, 2, 8)

    def forward(self, ids):
        x = self.embed(ids) * self.scale + torch.arange(ids.size(1), device=ids.device)[:, None]
        x = self.act(self.encoder(self.act(self.rnn(x)[0])))
        return self.out(x), x.mean(1)


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gru = nn.Linear(4, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, x, turns: int = 3):
        states, table = [x], {"last": x}
        while len(states) <= turns:
            states.append(self.cell(states[-1]).relu() if len(states) % 2 else -self.cell(states[-1]))
            table["last"] = states[-1]
        with torch.no_grad():
            size = table["last"].abs().max()
        packed = pack_padded_sequence(torch.stack(states, 1), torch.tensor([4, 2]), batch_first=True)
        return Pair(pad_packed_sequence(self.gru(packed)[0])[0], table["last"] / size)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, *, shift):
        with torch.no_grad():
            size = x.abs().max() + torch.ones(1, device=x.device)
        y = self.norm(self.fc(x)) / size + shift
        return {"y": y, "z": torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))}


def saved(how, model, *args, **kwargs):
    with open("model", "wb") as file:
        if how in ("export", "decomposed"):
            program = torch.export.export(model, args, kwargs)
            torch.export.save(program.run_decompositions({}) if how == "decomposed" else program, file)
        else:
            script = (
                torch.jit.trace(model, args, check_trace=False) if how == "trace" else torch.jit.script(model)
            )
            torch.jit.save(torch.jit.freeze(script) if how == "freeze" else script, file)
    return Source("model", trust=True)


def results(model, *args, **kwargs):
    outputs = tree_leaves(model(*args, **kwargs))
    parameters = sorted(model.named_parameters(), key=lambda item: item[0])
    return outputs, torch.autograd.grad(sum(t.square().sum() for t in outputs), [p for _, p in parameters])


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["script", "trace", "export"])
def test_outputs_gradients_and_calls_are_the_originals(here, how):
    torch.manual_seed(0)
    model, ids = Text().eval(), torch.randint(30, (2, 5))
    source = saved(how, model, ids)
    subject = loaders.load(source)
    assert_same_bits(results(subject.model.eval(), ids), results(model, ids))
    assert subject.model.out.weight is subject.model.embed.weight
    assert type(subject.layers["rnn"]).__name__ == "LSTM"
    assert subject.batch[0][0].dtype == torch.int64

    assert divergence.compare(source, devices="cpu,cpu+dtype=float64").verdict == "rounding"
    with faults.planted("tanh_backward", faults.scaled(1.01), lambda grad, _: grad.shape[-1] == 8):
        found = divergence.compare(source, devices=faults.PAIR).findings
    assert [(f.layer, f.call, f.phase) for f in found] == [("act", 1, "backward"), ("act", 0, "backward")]


def test_scripted_control_flow_runs(here):
    torch.manual_seed(0)
    model, x = Control(), torch.randn(2, 4)
    source = saved("script", model)
    rebuilt = loaders.load(source, need_batch=False).model
    assert_same_bits(results(rebuilt, x, turns=4), results(model, x, turns=4))
    assert rebuilt(x)._fields == Pair._fields
    result = divergence.compare(Source("model", shape=(2, 4), trust=True), devices="cpu,cpu+dtype=float64")
    assert (result.verdict, result.coverage) == ("rounding", 1)


def test_exported_branches_and_keywords_run(here):
    model, x, shift = Branching().eval(), torch.randn(3, 4), torch.randn(4)
    source = saved("export", model, x, shift=shift)
    subject = loaders.load(source)
    for sign in (1, -1):
        y = model.norm(model.fc(sign * x)) / (x.abs().max() + 1) + shift
        expected = {"y": y, "z": y.sin() if sign * x.sum() > 0 else y.cos()}
        assert_same_bits(subject.model(sign * x, shift=shift), expected)
    assert divergence.compare(source, devices="cpu,cpu+dtype=float64").verdict == "rounding"


def test_a_functional_export_still_updates_its_buffers(here):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    subject = loaders.load(saved("decomposed", model, x))
    assert_same_bits(subject.model(x), model(x))
    assert_same_bits(subject.layers["1"].running_mean, model[1].running_mean)
    assert "saved in train mode" in subject.notes[0]


def test_a_frozen_graph_is_one_layer(project):
    source = saved("freeze", project.model)
    subject = loaders.load(source)
    torch.testing.assert_close(subject.model(project.x), project.model(project.x))
    assert list(subject.layers) == [""]
    assert divergence.compare(source, devices="cpu,cpu+dtype=float64").verdict == "rounding"


@pytest.mark.parametrize("how", ["trace", "export"])
def test_train_mode_is_refused_where_the_graph_cannot_enter_it(project, refused, how):
    saved(how, project.model, project.x)
    assert "saved in eval mode" in refused("model", "--trust", "--train")


def test_a_scripted_model_trains(project):
    result = divergence.compare(saved("script", project.model), devices=faults.PAIR, train=True, steps=2)
    assert result.verdict in ("identical", "rounding")


def test_an_export_refuses_another_shape(project, refused):
    saved("export", project.model, project.x)
    assert "exported for shape (4, 3, 8, 8), not (2, 3, 8, 8)" in refused(
        "model", "--trust", "--shape", "2,3,8,8"
    )


def test_a_live_script_module_is_seen_layer_by_layer(project):
    with faults.planted("convolution", faults.scaled(1.001), faults.weight_is(6, 4)):
        result = divergence.compare(torch.jit.script(project.model), project.x, devices=faults.PAIR)
    assert [finding.layer for finding in result.findings] == ["blocks.0.conv"]


SECOND_DEVICE = """
import json, sys, divergence, tests.support.sim
from divergence.spec import Source
results = [divergence.compare(Source(name, trust=True), devices="cpu,sim") for name in sys.argv[1:]]
print(json.dumps([result.verdict for result in results]))
"""


def test_the_saved_device_follows_the_side(project, here):
    """The simulated device refuses CPU tensors, and the model makes `ones(device=x.device)`."""
    for how in ("script", "trace", "export"):
        saved(how, project.model, project.x)
        (here / "model").rename(how)
    done = subprocess.run(
        [sys.executable, "-c", SECOND_DEVICE, "script", "trace", "export"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)) <= {"identical", "rounding"}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(4), persistent=False)

    def forward(self, x):
        return x + self.count.add_(1) * torch.tensor([1.0, 2, 3, 4])


class CountsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(Counter())

    def forward(self, x):
        return self.block(self.block(x) * self.block[0].count)


@pytest.mark.parametrize("how", ["script", "export", "decomposed"])
def test_a_layer_that_is_called_twice_keeps_its_name_and_its_state(here, how):
    model, x = CountsTwice(), torch.randn(2, 4)
    subject = loaders.load(saved(how, model, x), need_batch=False)
    model = CountsTwice()
    assert_same_bits([subject.model(x) for _ in range(2)], [model(x) for _ in range(2)])
    assert list(subject.layers) == ["", "block", "block.0"]


class Scale:
    def __init__(self, factor: float):
        self.factor = factor

    def of(self, x: torch.Tensor):
        return x * self.factor


class Objects(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.calls = nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        sizes = [1]
        sizes.append(self.calls)
        return Scale(float(sum(sizes))).of(torch.jit.wait(torch.jit.fork(self.fc, x)))


def test_scripted_classes_attributes_and_forks_run(here):
    model, x = Objects(), torch.randn(2, 4)
    rebuilt = loaders.load(saved("script", model), need_batch=False).model
    assert_same_bits([rebuilt(x) for _ in range(2)], [model(x) for _ in range(2)])
