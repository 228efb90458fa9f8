"""Runs PyTorch's own samples of its modules, and prints a digest of all that each run gives."""

import copy
import hashlib
import itertools
import warnings

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES = 4  # of each module in each mode, spread over all that it has


class Holder(nn.Module):
    """A module with no weights is recorded only inside a model."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs)


def digest(model, given, autocast, gradients):
    args, kwargs = tree_map(lambda t: t.detach().clone() if torch.is_tensor(t) else t, given)
    torch.manual_seed(0)
    try:
        with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(gradients):
            results = [t for t in tree_leaves(model(*args, **kwargs)) if torch.is_tensor(t)]
        if ends := [t.float().square().sum() for t in results if t.requires_grad]:
            sum(ends).backward()
    except RuntimeError:
        return "refused"
    results += [*model.buffers(), *(p.grad for p in model.parameters() if p.grad is not None)]
    bits = [(t.dtype, t.detach().to_dense().flatten().tolist()) for t in results]
    return hashlib.sha256(repr(bits).encode()).hexdigest()[:16]


warnings.simplefilter("ignore")
model = Holder()
for info in module_db:
    for training in (False, True) if info.train_and_eval_differ else (False,):
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, training)
        samples = [sample for sample in samples if sample.forward_input]
        for sample in samples[:: -(-len(samples) // SAMPLES)]:
            made, called = sample.constructor_input, sample.forward_input
            made.kwargs.pop("_random_samples", None)  # they are in float64
            layer = info.module_cls(*made.args, **made.kwargs).train(training)
            if any(map(nn.parameter.is_lazy, layer.state_dict(keep_vars=True).values())):
                layer.initialize_parameters(*called.args)
            for modes in itertools.product((False, True), repeat=2):
                model.layer = copy.deepcopy(layer)
                print(info.name, training, *modes, digest(model, (called.args, called.kwargs), *modes))
