"""Small trainings as people write them, on either of two sets of kernels, with a fault from any step on."""

import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import divergence
from tests.support.faults import GradientTimes


class Faulty(nn.Module):
    """Hands its input on, until it is given a `change`."""

    change = None

    def forward(self, x):
        return self.change(x) if self.change else x * 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(36, 16, batch_first=True)

    def forward(self, x):
        return self.lstm(x.flatten(2))[0]


def _body(kind):
    """What follows the first convolution, and how many features it gives."""
    return {
        "relu": lambda: (nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()), 128),
        "pool": lambda: (nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1)), 72),
        "smooth": lambda: (nn.Sequential(nn.GroupNorm(2, 8), nn.GELU(), nn.Conv2d(8, 4, 3), nn.Tanh()), 64),
        "attention": lambda: (
            nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(36, 4, 48, 0.0, batch_first=True)),
            288,
        ),
        "recurrent": lambda: (Recurrent(), 128),
    }[kind]()


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.03, momentum=0.9),
    "adam": lambda weights: torch.optim.AdamW(weights, 3e-3),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 1e-3),
}
LOSSES = {
    "classes": lambda scores, truth: F.cross_entropy(scores, truth.argmax(1)),
    "squares": F.mse_loss,
    "by hand": lambda scores, truth: (scores - truth).abs().mean(),
}
LAYER_FAULTS = {
    "layer times 1.3": lambda x: x * 1.3,
    "layer negated": torch.neg,
    "gradient cut": lambda x: GradientTimes.apply(x, 0.0),
    "gradient negated": lambda x: GradientTimes.apply(x, -1.0),
    "gradient times 1.5": lambda x: GradientTimes.apply(x, 1.5),
}
LOOP_FAULTS = (
    "eval mode", "other data", "data scaled", "labels shifted", "rate", "no zero_grad", "state lost",
    "loss negated", "loss times 1.3", "step skipped", "weights shrunk", "clipped",
)  # fmt: skip


@dataclass(frozen=True)
class Training:
    body: str = "relu"
    optimizer: str = "sgd"
    loss: str = "classes"
    bfloat16: bool = False
    steps: int = 12
    rows: int = 16
    seed: int = 0
    one_batch: bool = False  # so the loss falls until it is all rounding

    def run(self, path, other_kernels, fault=None, first_faulty_step=0, layout=None):
        """Records it at `path`. Without one, it gives each step's outputs, loss, gradients and weights."""
        torch.manual_seed(self.seed)
        body, features = _body(self.body)
        layers = {
            "stem": nn.Conv2d(3, 8, 3),
            "body": body,
            "middle": Faulty(),
            "flat": nn.Flatten(),
            "head": nn.Linear(features, 5),
        }
        model = nn.Sequential()
        for name, layer in layers.items():
            model.add_module(name, layer)
        called, rows = model, slice(None)
        if layout:  # on ranks that each have every nth row
            called = DistributedDataParallel(model) if layout == "ddp" else fully_shard(model)
            rows = slice(dist.get_rank(), None, dist.get_world_size())
        optimizer, teacher = OPTIMIZERS[self.optimizer](model.parameters()), torch.randn(192, 5) / 14
        data, results = torch.Generator().manual_seed(self.seed), []
        with (
            torch.backends.mkldnn.flags(enabled=not other_kernels, allow_tf32=None),
            sdpa_kernel(SDPBackend.MATH) if other_kernels else nullcontext(),
            divergence.record(path, light=True) if path else nullcontext(),
        ):
            for step in range(self.steps):
                x = torch.randn(self.rows, 3, 8, 8, generator=data.manual_seed(0) if self.one_batch else data)
                now = fault if step >= first_faulty_step else None
                truth = (x.flatten(1) @ teacher).roll(int(now == "labels shifted"), 0)
                self._step(model, called, optimizer, x[rows], truth[rows], now, None if path else results)
            with torch.no_grad():
                called.eval()(x[rows])
        return results

    def _step(self, model, called, optimizer, x, truth, fault, results):
        model.train(fault != "eval mode")
        model.middle.change = LAYER_FAULTS.get(fault)
        x = {"other data": x.flip(-1), "data scaled": x * 1.05}.get(fault, x)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            scores = called(x).float()
        loss = LOSSES[self.loss](scores, truth)
        loss = loss * {"loss negated": -1, "loss times 1.3": 1.3}.get(fault, 1)
        if fault != "no zero_grad":
            optimizer.zero_grad()
        loss.backward()
        if fault == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        if fault == "state lost":
            optimizer.state.clear()
        if fault == "rate":
            optimizer.param_groups[0]["lr"] = 2 * optimizer.defaults["lr"]
        if fault != "step skipped":
            optimizer.step()
        if fault == "weights shrunk":
            with torch.no_grad():
                model.head.weight.mul_(0.7)
        if results is not None:
            gradients, weights = (
                [t.detach().clone() for t in each] for each in zip(*((w.grad, w) for w in model.parameters()))
            )
            results.append(
                {
                    "outputs": [scores.detach()],
                    "loss": [loss.detach()],
                    "gradients": gradients,
                    "weights": weights,
                }
            )


def healthy_trainings(steps):
    """Every body with every optimizer, in both dtypes; the losses, batch sizes and seeds go round."""
    kinds = [
        (b, o, half)
        for half in (False, True)
        for b in ("relu", "pool", "smooth", "attention", "recurrent")
        for o in OPTIMIZERS
    ]
    return [
        Training(
            body, optimizer, list(LOSSES)[(n + n // 3) % 3], half, steps, (16, 4)[n % 4 == 3], n, n % 5 == 4
        )
        for n, (body, optimizer, half) in enumerate(kinds)
    ]


if __name__ == "__main__":  # under torchrun
    dist.init_process_group("gloo")
    for fields, layout, path, fault, first in json.loads(sys.argv[1]):
        Training(**fields).run(path, True, fault, first, layout)
    dist.destroy_process_group()
