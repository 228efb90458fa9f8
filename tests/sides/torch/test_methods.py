"""`--method`: entry points other than `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from tests.support.faults import PAIR, planted


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(8, 4), nn.Embedding(10, 4)

    def encode_image(self, pixels):
        return self.image(pixels).tanh()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.image(batch[0]), batch[1])


def build():
    return TwoTowers(), torch.randn(6, 8)


@pytest.mark.parametrize("method", ["encode_image", "training_step"])
def test_a_fault_under_another_method_is_placed(method):
    model, pixels = build()
    batch = pixels if method == "encode_image" else (pixels, torch.arange(6) % 4)
    assert divergence.repeat(model, batch, method=method, runs=2).verdict == "identical"
    with planted("addmm", lambda run, *args: run(*args) * 1.01):
        result = divergence.compare(model, batch, devices=PAIR, method=method)
    assert [(f.layer, f.phase, f.cause) for f in result.findings] == [("image", "forward", "kernel")]
    assert type(model) is TwoTowers and "forward" not in vars(model)


@pytest.mark.parametrize(("method", "words"), [(None, "--method"), ("encode", "encode_image, training_step")])
def test_a_missing_method_names_the_remedy(method, words):
    with pytest.raises(divergence.DivergenceError, match=words):
        divergence.compare(*build(), devices="cpu,cpu", method=method)


def test_a_trace_is_compared_only_under_its_own_method(verdict, capsys):
    model = f"{__file__}:build"
    assert verdict("record", model, "--method", "encode_image", "-o", "a.h5")[0] == 0
    assert verdict("compare", model, "--method", "encode_image", "--against", "a.h5")[0] == 0
    assert verdict("compare", model, "--method", "training_step", "--against", "a.h5")[0] == 2
    assert "--method encode_image" in " ".join(capsys.readouterr().err.split())
