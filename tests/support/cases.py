"""Broken models with the right answer for each. The tests and the benchmark's scoring share them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import zoo
from tests.support.faults import FAULTY, PAIR, changing, planted, scaled, truncated_to_tf32, weight_is
from tests.support.zoo import Net, chain


@dataclass
class Case:
    build: Callable
    fault: Callable
    answer: list  # every finding, in order, as (layer, pass, cause, op)
    devices: str = PAIR
    side: int | None = 1


def _one_element(y):
    y[2, 7, 3, 5] += 0.01
    return y


def _nan_channel(y):
    y[:, -1] = torch.nan
    return y


def _as_if_contiguous(run, x):
    return run(x.as_strided(x.shape, torch.empty(x.shape).stride()))


def _last_wins(run, x, *rest):
    values, indices = run(x.flip(-1), *rest)
    return values, x.shape[-1] - 1 - indices


def _seeded(build):
    def run():
        torch.manual_seed(0)
        return build()

    return run


@_seeded
def transposing():
    turn = Net(lambda self, x: x.transpose(1, 2))
    return chain(a=nn.Linear(8, 8), first=nn.SiLU(), turn=turn, second=nn.SiLU()), torch.randn(4, 6, 8)


@_seeded
def faint_gradients():
    model, x = zoo.cnn()
    model.head.weight.data *= 1e-12
    return model, x


@_seeded
def router():
    def forward(self, x):
        return self.experts(self.gate(x).clamp(max=0).topk(1).indices)

    return Net(forward, gate=nn.Linear(8, 6), experts=nn.Embedding(6, 4)), torch.randn(16, 8)


@_seeded
def too_large_for_float16():
    model = chain(a=nn.Linear(32, 32), b=nn.Linear(32, 32), norm=nn.LayerNorm(32))
    model.a.weight.data *= 400
    model.b.weight.data *= 400
    return model, torch.randn(16, 32)


@_seeded
def chaos():
    def logistic(self, x):
        for _ in range(40):
            x = 4 * x * (1 - x)
        return x

    model = chain(conv=nn.Conv2d(32, 8, 3), squash=nn.Sigmoid(), chaos=Net(logistic), out=nn.Conv2d(8, 2, 1))
    return model, torch.randn(4, 32, 12, 12)


@_seeded
def branching():
    def forward(self, x):
        return F.gelu(x) if torch.backends.mkldnn.enabled else x * torch.sigmoid(1.702 * x)

    return chain(a=nn.Linear(8, 8), act=Net(forward), b=nn.Linear(8, 2)), torch.randn(4, 8)


def _conv(spoil, out, inp):
    return lambda: planted("convolution", spoil, weight_is(out, inp))


def _conv_backward(spoil, out, inp):
    return lambda: planted("convolution_backward", spoil, weight_is(out, inp, position=2))


def _at(layer, phase="forward", cause="kernel", op="convolution"):
    return [(layer, phase, cause, op)]


def _back(layer, op="convolution_backward"):
    return _at(layer, "backward", op=op)


_SWAP = changing(lambda y: y.transpose(2, 3).contiguous())
CASES = {
    "scaled by 1e-4": Case(zoo.cnn, _conv(scaled(1.0001), 24, 24), _at("second.conv")),
    "one wrong element": Case(zoo.cnn, _conv(changing(_one_element), 24, 16), _at("down")),
    "transposed result": Case(zoo.cnn, _conv(_SWAP, 32, 24), _at("mix")),
    "first side wrong": Case(zoo.cnn, _conv(_SWAP, 32, 24), _at("mix"), f"{FAULTY},cpu", 0),
    "NaN channel": Case(zoo.cnn, _conv(changing(_nan_channel), 16, 16), _at("first.conv")),
    "NaN on the first side": Case(
        zoo.cnn, _conv(changing(_nan_channel), 16, 16), _at("first.conv"), f"{FAULTY},cpu", 0
    ),
    "functional op": Case(zoo.cnn, lambda: planted("softplus", scaled(1.001)), _at("", op="softplus")),
    "input gradient": Case(zoo.cnn, _conv_backward(scaled(1.0002, 0), 24, 24), _back("second.conv")),
    "weight gradient": Case(
        zoo.cnn, _conv_backward(changing(lambda g: g.flip(-1), 1), 24, 16), _back("down")
    ),
    "faint gradient negated": Case(faint_gradients, _conv_backward(scaled(-1, 0), 32, 24), _back("mix")),
    "pooling gradient": Case(
        zoo.cnn,
        lambda: planted("max_pool2d_with_indices_backward", scaled(1.0002)),
        _back("pool", "max_pool2d_with_indices_backward"),
    ),
    "among functional ReLUs": Case(
        zoo.functional,
        lambda: planted("convolution_backward", scaled(1.001, 1), lambda g, *_: g.shape[-1] == 16),
        _back(""),
    ),
    "strides ignored": Case(
        transposing,
        lambda: planted("silu", _as_if_contiguous, lambda x: not x.is_contiguous()),
        _at("second", op="silu"),
    ),
    "before an in-place op": Case(
        zoo.in_place_on_views,
        lambda: planted("mm", scaled(1.001), lambda a, b: b.shape == (8, 12)),
        _back("a", "mm"),
    ),
    "tied weight": Case(
        zoo.tied_weights,
        lambda: planted("embedding_dense_backward", scaled(1.001)),
        _back("embed", "embedding_dense_backward"),
    ),
    "inside a recurrent layer": Case(
        zoo.bilstm, lambda: planted("tanh", scaled(1.001)), _at("lstm", op="tanh")
    ),
    "hidden TF32": Case(
        zoo.cnn, lambda: planted("convolution", truncated_to_tf32), _at("stem", cause="precision")
    ),
    "tie": Case(router, lambda: planted("topk", _last_wins), _at("", cause="tie", op="topk"), side=None),
    "overflow": Case(
        too_large_for_float16, nullcontext, _at("b", cause="overflow", op="addmm"), "cpu,cpu+dtype=float16"
    ),
    "chaos": Case(chaos, nullcontext, _at("chaos", cause="amplified", op=None), side=None),
    "other code": Case(branching, nullcontext, _at("act", cause="code", op=None), side=None),
}


def places(result):
    return [(f.layer, f.phase) for f in result.findings]


def answers(result):
    return [(f.layer, f.phase, f.cause, f.op and f.op.name) for f in result.findings]
