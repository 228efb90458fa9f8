"""Models that differ from run to run, as code references for fresh processes."""

import random

import torch
from torch import nn

from tests.support import zoo
from tests.support.faults import planted, weight_is


def _shuffled(run, gradient, x, *rest):
    order = random.SystemRandom().sample(range(len(x)), len(x))
    results = run(gradient, x, *rest)
    return results[0], run(gradient[order], x[order], *rest)[1], results[2]


def atomics(out=24, inp=16, active=lambda x: not torch.are_deterministic_algorithms_enabled()):
    """One convolution sums its weight gradient in a new order every time."""
    return planted("convolution_backward", _shuffled, weight_is(out, inp, position=2), active=active)


def big_batch_cnn():
    return zoo.cnn()[0], torch.randn(16, 3, 8, 8)


def hash_order():
    def forward(self, x):
        results = {name: part(x) for name, part in self.parts.items()}
        return sum(results[name] for name in set(results))

    torch.manual_seed(0)
    merge = zoo.Net(forward, parts=nn.ModuleDict({f"part{i}": nn.Linear(8, 8) for i in range(12)}))
    return zoo.chain(a=nn.Linear(8, 8), merge=merge, b=nn.Linear(8, 2)), torch.randn(4, 8)


def uninitialised():
    """Each load leaves other values in a buffer, whatever the seed."""
    torch.manual_seed(0)
    scale = zoo.Net(lambda self, x: x * self.factors)
    scale.register_buffer("factors", torch.tensor([random.SystemRandom().random() for _ in range(8)]))
    return zoo.chain(a=nn.Linear(8, 8), scale=scale), torch.randn(4, 8)
