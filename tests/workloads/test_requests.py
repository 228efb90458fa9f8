"""Nothing that was asked for is dropped."""

import shutil
import threading

import pytest
import torch
from torch import nn

import divergence
from divergence.spec import Training
from tests.support import zoo
from tests.support.cases import places
from tests.support.faults import GradientTimes, faulty
from tests.support.ways import WAYS, compared, record


@pytest.mark.parametrize("way", WAYS)
def test_every_input_that_asks_for_a_gradient_gets_one(way, tmp_path):
    model = zoo.Net(lambda self, x, z: self.a(x) + GradientTimes.apply(z, 1.0 + faulty()), a=nn.Linear(4, 4))
    batch = torch.randn(8, 4), torch.randn(8, 4, requires_grad=True)
    assert places(compared(way, tmp_path, (model, batch))) == [("", "backward")]
    assert batch[1].grad is None


@pytest.mark.parametrize(
    "options",
    [{"train": True}, {"steps": 3}, {"steps": 1}, {"layers": ["a"]}, {"depth": 1}, {"backward": False}],
)
def test_against_refuses_what_the_trace_did_not_do(options, tmp_path):
    model, x = zoo.fixture()
    record(tmp_path / "a.h5", model, x)
    with pytest.raises(divergence.DivergenceError, match="record the trace with it"):
        divergence.compare(model, against=tmp_path / "a.h5", **options)


def test_against_accepts_what_the_trace_did(tmp_path):
    model, x = zoo.fixture()
    record(tmp_path / "a.h5", model, x, train=True, steps=Training(2, "adam"))
    assert divergence.compare(model, x, against=tmp_path / "a.h5", train=True, steps=2).verdict == "identical"
    with pytest.raises(divergence.DivergenceError, match="`lr`"):
        divergence.compare(model, x, against=tmp_path / "a.h5", steps=Training(2, lr=0.5))


def two_ranks(path, monkeypatch, factor):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        model, x = zoo.around(lambda self, x: x * factor)
        with divergence.record(path):
            model(x).sum().backward()
    return path


def test_a_fault_on_two_ranks_is_reported_for_both(tmp_path, monkeypatch):
    result = divergence.diff(
        two_ranks(tmp_path / "a.h5", monkeypatch, 1), two_ranks(tmp_path / "b.h5", monkeypatch, 2)
    )
    assert [(f.layer, f.rank) for f in result.findings] == [("middle", 0), ("middle", 1)]


def test_an_old_trace_is_not_read_in_place_of_fresh_ranks(tmp_path, monkeypatch):
    paths = [two_ranks(tmp_path / name, monkeypatch, factor) for name, factor in (("a.h5", 1), ("b.h5", 2))]
    for path in paths:
        shutil.copy(tmp_path / "a.rank0.h5", path)
    with pytest.raises(divergence.DivergenceError, match=r"a\.rank0\.h5 exist"):
        divergence.diff(*paths)


def test_a_layer_on_another_thread_is_named():
    def forward(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(self.act(x)))
        thread.start()
        thread.join()
        return results[0]

    result = divergence.compare(*zoo.around(forward, act=nn.Tanh()), devices="cpu,cpu", backward=False)
    assert [item.what for item in result.unchecked if "thread" in item.reason] == ["middle.act"]


def test_against_with_another_batch_shows_that_batchs_outputs(tmp_path):
    model, x = zoo.cnn()
    record(tmp_path / "a.h5", model, x)
    (effect,) = divergence.compare(model, x * 255, against=tmp_path / "a.h5").outputs
    assert effect.difference.rel == pytest.approx(
        float((model.eval()(x * 255) - model(x)).norm() / model(x).norm()), rel=1e-3
    )


def test_a_compiled_function_that_ran_uncompiled_is_named():
    squash = torch.compile(lambda x: x.tanh() * 2, backend="eager")
    result = divergence.compare(*zoo.around(lambda self, x: squash(x)), devices="cpu,cpu")
    assert [item.what for item in result.unchecked] == ["the compiled code in middle"]


def test_a_hook_that_is_not_run_is_named():
    model, x = zoo.around(lambda self, x: x)
    model.a.bias.register_post_accumulate_grad_hook(lambda _: setattr(model.a.bias, "data", torch.zeros(16)))
    (item,) = divergence.compare(model, x, devices="cpu,cpu").unchecked
    assert "a.bias" in item.what and model.a.bias.any()
