"""A user's project in a folder of its own: train.py, whose main guard must never run."""

import sys
import types

import pytest
import torch

TRAIN = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(4, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.blocks = nn.ModuleList([Block(width)])
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(x.mean((2, 3)))) + torch.ones(5, device=x.device)


if __name__ == "__main__":
    open("training-started", "w").close()
"""


@pytest.fixture(autouse=True)
def forgotten_imports(tmp_path_factory, monkeypatch):
    """Each test's train.py is its own, as it would be in a new process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path_factory.getbasetemp())):
            del sys.modules[name]


@pytest.fixture
def project(here, monkeypatch):
    """The trained model and its batch. Its classes pickle as `__main__.Net`, as a training script's do."""
    (here / "train.py").write_text(TRAIN)
    script = types.ModuleType("script")
    exec(compile(TRAIN, str(here / "train.py"), "exec"), vars(script))
    monkeypatch.setitem(sys.modules, "script", script)
    script.__file__ = str(here / "train.py")

    def save_whole(value, name, **options):
        with pytest.MonkeyPatch.context() as patch:
            for kind in (script.Net, script.Block):
                patch.setattr(kind, "__module__", "__main__")
                patch.setattr(sys.modules["__main__"], kind.__name__, kind, raising=False)
            torch.save(value, name, **options)

    torch.manual_seed(5)
    model, x = script.Net(), torch.randn(4, 3, 8, 8)
    model(x)  # moves the running statistics
    torch.save(x, "x.pt")
    yield types.SimpleNamespace(model=model.eval(), x=x, save_whole=save_whole, Net=script.Net)
    assert not (here / "training-started").exists()
