"""A torch that lacks a private name says which, and fails only where that name is needed."""

import re

import pytest
import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch import internals, loaders
from divergence.spec import Source

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize(
    "path", ["torch._absent", "torch._C._absent", "torch._absent.name", "torch.Tensor._absent"]
)
def test_a_missing_name_is_named(path):
    with pytest.raises(DivergenceError, match=f"has no {re.escape(path)}, "):
        internals.private(path)


def test_a_missing_attribute_is_named():
    with pytest.raises(DivergenceError, match=r"has no ReLU\._absent, "):
        internals.member(nn.ReLU(), "_absent")


def test_a_renamed_checkpoint_function_is_named_and_nothing_stays_patched(monkeypatch):
    name, function = "_checkpoint_without_reentrant_generator", torch.utils.checkpoint.CheckpointFunction
    monkeypatch.delattr(torch.utils.checkpoint, name)
    before = dict(vars(function))
    with pytest.raises(DivergenceError, match=name), internals.without_checkpointing():
        pass
    assert vars(function) == before


@pytest.mark.parametrize(
    ("path", "broken", "sound"),
    [
        ("torch._C.import_ir_module_from_buffer", Source("script.pt", trust=True), Source("model.pt")),
        (
            "torch._weights_only_unpickler.get_globals_in_pkl",
            Source("model.pt"),
            Source("script.pt", trust=True),
        ),
    ],
)
def test_a_loaders_missing_name_breaks_only_its_format(here, monkeypatch, path, broken, sound):
    torch.save(nn.Linear(3, 2), "model.pt")
    torch.jit.script(nn.Linear(3, 2)).save("script.pt")
    monkeypatch.delattr(path)
    with pytest.raises(DivergenceError, match=re.escape(path)):
        loaders.load(broken)
    assert loaders.load(sound).batch[0][0].shape == (4, 3)
