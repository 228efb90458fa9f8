"""Models that get a refusal or a finding with advice, for tests/test_advice.py."""

import torch
from torch import nn

from tests.support import faults, zoo


def mlp(width=8):
    torch.manual_seed(0)
    return zoo.chain(a=nn.Linear(4, width), act=nn.Tanh(), b=nn.Linear(width, 2)), torch.randn(5, 4)


def architecture(width=8):
    return mlp(width)[0]


def renamed():
    model, x = mlp()
    return zoo.chain(first=model.a, act=model.act, second=model.b), x


def without_layers():
    return zoo.Net(lambda self, x: x.view(-1, 7) * self.scale, scale=nn.Parameter(torch.ones(())))


def lazy():
    return nn.LazyLinear(2)


def only_in_inference():
    return zoo.around(lambda self, x: torch.from_numpy(x.numpy()))


def needing_rows():
    """A guessed batch runs in eval mode, where it is tried, and fails in training."""
    return zoo.Net(lambda self, x: self.a(x).view(11 if self.training else -1, 2), a=nn.Linear(4, 2))


def stepping():
    import lightning

    class Steps(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(4, 2)

        def training_step(self, batch, batch_idx):
            return self.a(batch).sum()

    return Steps(), torch.randn(5, 4)


def under_a_stray_autocast():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=faults.faulty()):
            return self.a(x).float()

    torch.manual_seed(0)
    return zoo.Net(forward, a=nn.Linear(16, 16)), torch.randn(8, 16)


def tied():
    def pick(self, x):
        scores = 1 + torch.linspace(0, 2e-7, x.shape[-1]) * (1 if faults.faulty() else -1)
        return x * x[..., scores.argmax(), None]

    return zoo.around(pick)


def delayed():
    """The CPU smears this copy. The other side reads first, as a GPU may."""

    def delay(self, x):
        x = x.clone()
        x[:, 1:] = x[:, :-1] if faults.faulty() else x[:, :-1].clone()
        return x

    torch.manual_seed(0)
    return zoo.chain(a=nn.Linear(5, 8), delay=zoo.Net(delay), b=nn.Linear(8, 2)), torch.randn(3, 6, 5)


def own_loss(outputs, targets):
    return outputs.square().mean()
