"""State that a layer writes: it is compared, it is carried from step to step, and it never leaks."""

import copy
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence.spec import Training
from tests.support import zoo
from tests.support.cases import places
from tests.support.faults import PAIR, GradientTimes, faulty
from tests.support.ways import WAYS, compared


class Helper:
    last = 0


class Slotted:
    __slots__ = ("last",)

    def __init__(self):
        self.last = torch.zeros(32)


def _set(holder, name, value):
    setattr(holder, name, value)


# How each kind of state is written, and read back.
STATE = {
    "attribute": (lambda s, v: _set(s, "last", v), lambda s: s.last),
    "tuple": (lambda s, v: _set(s, "pair", (v, s.pair[0])), lambda s: s.pair[0] + s.pair[1]),
    "helper": (lambda s, v: _set(s.helper, "last", v), lambda s: s.helper.last),
    "slots": (lambda s, v: _set(s.slotted, "last", v), lambda s: s.slotted.last),
    "nested": (lambda s, v: s.box.table.update(last=[v]), lambda s: s.box.table["last"][0]),
    "deque": (lambda s, v: s.history.append(v), lambda s: sum(s.history)),
    "child's buffer": (lambda s, v: s.child.running_mean.copy_(v), lambda s: s.child.running_mean.clone()),
    "data in place": (lambda s, v: s.codes.data.mul_(0.5).add_(v), lambda s: s.codes.clone()),
    "data replaced": (lambda s, v: _set(s.codes, "data", v.clone()), lambda s: s.codes.clone()),
    "array": (lambda s, v: np.add(s.array, v.numpy(), out=s.array), lambda s: torch.tensor(s.array)),
    "through NumPy": (lambda s, v: np.copyto(s.pair[0].numpy(), v.numpy()), lambda s: s.pair[0].clone()),
    "int": (lambda s, v: _set(s, "last", int(v.square().sum() * 20)), lambda s: s.last),
    "float": (lambda s, v: _set(s, "last", v.square().sum().item()), lambda s: s.last),
}


def stateful(name, fault=lambda: False):
    write, read = STATE[name]

    def forward(self, x):
        y = x + read(self)
        write(self, x.detach().mean((0, 1)) * (-3 if fault() else 1))
        return y

    return zoo.around(
        forward,
        last=0,
        array=np.zeros(32, np.float32),
        pair=(torch.zeros(32), torch.zeros(32)),
        helper=Helper(),
        slotted=Slotted(),
        box=SimpleNamespace(table={"last": [0]}),
        history=deque(maxlen=2),
        child=nn.BatchNorm1d(32, affine=False),
        codes=nn.Parameter(torch.zeros(32), requires_grad=False),
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STATE)
def test_state_that_is_written_wrongly_is_found_at_once(name, way, tmp_path):
    assert places(compared(way, tmp_path, stateful(name, faulty))) == [("middle", "forward")]


@pytest.mark.parametrize("name", STATE)
def test_state_reaches_neither_the_other_side_nor_the_caller(name):
    model, x = stateful(name)
    expected = copy.deepcopy(model)(x)
    assert divergence.compare(model, x, devices="cpu,cpu", steps=2).verdict == "identical"
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", STATE)
def test_a_training_carries_state_as_the_users_own_loop_does(name, here):
    model, x = stateful(name)
    torch.save(targets := torch.randn(4, 16, 32), "targets.pt")
    result = divergence.compare(model, x, devices=PAIR, steps=Training(4, lr=0.5, targets="targets.pt"))
    optimizer, losses = torch.optim.SGD(model.eval().parameters(), lr=0.5), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(x), targets))
        losses[-1].backward()
        optimizer.step()
    assert result.verdict == "rounding"
    assert result.curves.losses[0] == [loss.item() for loss in losses]


@pytest.mark.parametrize("way", WAYS)
def test_state_that_only_one_side_writes_is_a_finding(way, tmp_path):
    model, x = zoo.around(lambda self, x: (faulty() and _set(self, "extra_loss", x.mean()), x)[1])
    assert [(f.layer, f.cause) for f in compared(way, tmp_path, (model, x)).findings] == [("middle", "code")]


def test_a_parent_that_writes_into_its_child_is_blamed_for_it():
    def forward(self, x):
        self.norm.running_var.fill_(3.0 if faulty() else 2.0)
        return self.norm(x)

    assert places(divergence.compare(*zoo.around(forward, norm=nn.BatchNorm1d(16)), devices=PAIR)) == [
        ("middle", "forward")
    ]


def test_a_timing_is_not_state():
    model, x = zoo.around(lambda self, x: (_set(self, "finished", time.perf_counter()), x.tanh())[1])
    assert divergence.compare(model, x, devices=PAIR).exit_status == 0


def test_a_cache_may_follow_its_input_to_another_dtype():
    def forward(self, x):
        self.table = self.table.to(x.dtype)
        return x + self.table

    model, x = zoo.around(forward, table=torch.randn(32))
    assert divergence.compare(model, x, devices="cpu,cpu+autocast=bfloat16").exit_status == 0


def test_generators_that_a_model_holds_are_rewound():
    def forward(self, x):
        return x + self.numbers.random() + torch.rand((), generator=self.generator)

    model, x = zoo.around(forward, numbers=np.random.default_rng(0), generator=torch.Generator())
    before = model.middle.generator.get_state()
    assert divergence.compare(model, x, devices="cpu,cpu").verdict == "identical"
    assert torch.equal(model.middle.generator.get_state(), before)
    assert model.middle.numbers.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("way", WAYS)
def test_a_loss_that_a_layer_keeps_gets_a_backward_pass(way, tmp_path):
    def build(factor):
        return zoo.around(
            lambda self, x: (_set(self, "loss", GradientTimes.apply(x, factor()).square().mean()), x)[1]
        )

    assert compared(way, tmp_path, build(lambda: 1.0)).exit_status == 0
    assert places(compared(way, tmp_path, build(lambda: 1.0 - 2 * faulty()))) == [("middle", "backward")]


@pytest.mark.parametrize("way", WAYS)
def test_a_hook_on_a_parameter_runs(way, tmp_path):
    model, x = zoo.around(lambda self, x: x)
    model.a.weight.register_hook(lambda gradient: gradient * 1000)
    assert compared(way, tmp_path, (model, x)).exit_status == 0
    model.a.weight.register_hook(lambda gradient: -gradient if faulty() else gradient)
    result = compared(way, tmp_path, (model, x))
    assert places(result) == ([] if "diff" in way else [("a", "backward")]) and result.exit_status
