"""Small models built from a seed, each with an optional gross fault that strikes while oneDNN is off."""

import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.faults import GradientTimes, faulty
from tests.support.zoo import Net

WIDTH, LENGTH = 16, 16  # every block maps (batch, WIDTH, LENGTH) to the same shape


def _conv():
    return nn.Conv1d(WIDTH, WIDTH, 3, padding=1)


def _attention(self, x):
    q, k, v = (part(x)[:, None] for part in (self.q, self.k, self.v))
    return x + F.scaled_dot_product_attention(q, k, v)[:, 0]


def _smoothing(self, x):
    self.mean.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x - self.mean.to(x.dtype, copy=True)


BLOCKS = [
    _conv,
    nn.ReLU,
    nn.GELU,
    nn.Tanh,
    lambda: nn.Linear(LENGTH, LENGTH),
    lambda: nn.LayerNorm(LENGTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.GroupNorm(4, WIDTH),
    lambda: nn.MaxPool1d(3, 1, 1),
    lambda: nn.Dropout(0.2),
    lambda: Net(lambda self, x: x + F.relu(self.conv(x)), conv=_conv()),
    lambda: Net(lambda self, x: x * self.gate(x).sigmoid(), gate=_conv()),
    lambda: Net(lambda self, x: x + self.lstm(x)[0], lstm=nn.LSTM(LENGTH, LENGTH, batch_first=True)),
    lambda: Net(_attention, **{name: nn.Linear(LENGTH, LENGTH) for name in "qkv"}),
    lambda: Net(_smoothing, mean=torch.zeros(WIDTH, LENGTH)),
]


def _keep(self, value):
    self.kept = value


def _keep_in_deque(self, value):
    self.history.append(value)


def _keep_in_child(self, value):
    self.child.table.copy_(value.mean(0))


def _keep_through_data(self, value):
    self.codes.data.mul_(0.5).add_(value.mean(0))


def _state_fault(keep):
    return lambda self, x, factor: (keep(self, x.detach() * factor), x)[1]


# Each takes a factor that is 1 on a healthy side.
FAULTS = {
    "output": lambda self, x, factor: x * factor,
    "one sample": lambda self, x, factor: torch.cat([x[:1] * factor, x[1:]]),
    "gradient": lambda self, x, factor: GradientTimes.apply(x, factor),
    "gradient behind a ReLU": lambda self, x, factor: GradientTimes.apply(x.relu(), factor),
    "parameter's gradient": lambda self, x, factor: x * GradientTimes.apply(self.gain, factor),
    "stray detach": lambda self, x, factor: x + 2 * (x.tanh() if factor == 1 else x.tanh().detach()),
    "attribute": _state_fault(_keep),
    "deque": _state_fault(_keep_in_deque),
    "child's buffer": _state_fault(_keep_in_child),
    "parameter's data": _state_fault(_keep_through_data),
}


class Site(nn.Module):
    """Where the fault is planted."""

    def __init__(self, kind, factor):
        super().__init__()
        self.kind, self.factor, self.history = kind, factor, deque(maxlen=2)
        self.gain = nn.Parameter(torch.ones(LENGTH))
        self.codes = nn.Parameter(torch.zeros(WIDTH, LENGTH), requires_grad=False)
        self.child = nn.Module()
        self.child.register_buffer("table", torch.zeros(WIDTH, LENGTH))

    def forward(self, x):
        return FAULTS[self.kind](self, x, self.factor if faulty() else 1)


def build(seed, broken):
    """A model, its batch and whether to run it in train mode."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    layers = [_conv(), *(choose.choice(BLOCKS)() for _ in range(choose.randint(1, 5)))]
    kind, factor = choose.choice(sorted(FAULTS)), choose.choice([-1.0, 0.0, 0.5, 2.0, 10.0])
    layers.insert(choose.randint(1, len(layers)), Site(kind, factor if broken else 1))
    dtype = choose.choice([torch.float32, torch.float32, torch.bfloat16])
    batch = torch.randn(choose.randint(2, 5), WIDTH, LENGTH).to(dtype)
    return nn.Sequential(*layers).to(dtype), batch, choose.random() < 0.5


def plain_gap(seed):
    """By plain torch, the most that the fault changes an output, a gradient or state."""
    results = []
    for broken in (False, True):
        model, batch, train = build(seed, broken)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            output = model.train(train)(batch.requires_grad_())
            output.backward(torch.randn_like(output))
        (site,) = (layer for layer in model if isinstance(layer, Site))
        state = [getattr(site, "kept", None), *site.history, site.child.table, site.codes]
        results.append(
            [t.detach().float() for t in (output, batch.grad, site.gain.grad, *state) if t is not None]
        )
    return max(float((a - b).norm() / a.norm()) for a, b in zip(*results) if a.norm() > 1e-3)
