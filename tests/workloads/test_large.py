"""Large models, long loops and light results, with the thresholds turned down."""

import gc
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import divergence
from divergence.diagnosis.checks import earlier_calls
from divergence.sides.torch import loaders, on_demand, placing
from divergence.sides.torch.capture import counting
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.loaders import weights
from divergence.sides.torch.runner import TorchRunner
from divergence.spec import Source
from tests.support import faults, zoo


def figures(result):
    return result.verdict, result.rows, [(f.layer, f.cause, f.difference) for f in result.findings]


@pytest.mark.parametrize("side", ["dtype=float64", "dtype=bfloat16"])
@pytest.mark.parametrize("name", ["cnn", "transformer", "tied_weights", "cancelling", "reparametrised"])
def test_weights_that_are_cast_as_they_are_read_give_the_same_figures(name, side, monkeypatch):
    def compare():
        return divergence.compare(*zoo.MODELS[name](), devices=f"cpu,cpu+{side}", backward=False)

    usual, casts, made_real = compare(), [], on_demand.made_real
    monkeypatch.setattr(placing, "LARGE_MODEL", 0)
    monkeypatch.setattr(on_demand, "made_real", lambda t: casts.append(type(t)) or made_real(t))
    assert figures(compare()) == figures(usual) and on_demand.OnDemand in casts


def test_a_large_model_that_writes_to_its_weights_is_refused(monkeypatch):
    monkeypatch.setattr(placing, "LARGE_MODEL", 0)
    with pytest.raises(divergence.DivergenceError, match="writes to its weights"):
        model = nn.Embedding(9, 4, max_norm=0.1)
        divergence.compare(model, torch.arange(4), devices="cpu,cpu+dtype=float64", backward=False)


def test_large_weights_stay_in_their_file_and_stay_tied(here, monkeypatch):
    saved = {name: 2 * tensor for name, tensor in zoo.tied_weights()[0].named_parameters()}
    safetensors.torch.save_file(saved, "w.safetensors")
    monkeypatch.setattr(weights, "LARGE_MODEL", 0)
    model = loaders.load(Source("w.safetensors", "tests.support.zoo:tied_weights")).model
    assert all(torch.equal(tensor, saved[name]) for name, tensor in model.named_parameters())
    assert not any(tensor.untyped_storage().resizable() for tensor in model.parameters())  # mapped
    assert len(list(model.parameters())) == len(saved)


def loop(count, wrong_from=None):
    def forward(self, x):
        for number in range(count):
            x = self.cell(x, wrong_from is not None and number >= wrong_from)
        return x

    def cell(self, x, is_wrong):
        return torch.tanh(x @ self.weight + 0.5) * (1.001 if is_wrong and faults.faulty() else 1)

    torch.manual_seed(0)
    return zoo.Net(forward, cell=zoo.Net(cell, weight=nn.Parameter(torch.randn(8, 8) / 5))), torch.randn(2, 8)


def test_too_many_calls_are_refused_and_depth_helps(monkeypatch):
    monkeypatch.setattr(counting, "COUNTED_FROM", 5)
    monkeypatch.setattr(counting, "MOST_CALLS", 20)
    assert divergence.compare(*loop(15), devices="cpu,cpu").calls == 16
    with pytest.raises(divergence.DivergenceError, match=r"more than 20 layer calls.*--depth"):
        divergence.compare(*loop(25), devices="cpu,cpu")
    assert divergence.compare(*loop(25), devices="cpu,cpu", depth=0).verdict == "identical"


def test_only_the_first_findings_are_diagnosed(monkeypatch):
    monkeypatch.setattr(earlier_calls, "MOST_DIAGNOSED", 2)
    monkeypatch.setattr(earlier_calls, "SIZED_CALLS", 3)
    findings = divergence.compare(*loop(12, wrong_from=4), devices=faults.PAIR, backward=False).findings
    assert [finding.call for finding in findings] == list(range(4, 12))
    assert ["like call 4" in finding.detail for finding in findings] == [False] * 2 + [True] * 6
    assert not any(finding.confirmed for finding in findings[2:])


def test_a_light_result_says_the_same_and_gives_a_reproducer(here, verdict, shell):
    words, reports = ("compare", "tests.support.zoo:cnn", "--devices", "cpu,cpu+tf32=emulate"), {}
    for name, options in (("full", []), ("light", ["--light"])):
        verdict(*words, *options, "-o", f"{name}.h5")
        reports[name] = verdict("report", f"{name}.h5")[1]
    assert all(reports["full"][key] == reports["light"][key] for key in ("findings", "layers", "outputs"))
    assert (here / "light.h5").stat().st_size < (here / "full.h5").stat().st_size / 3
    assert shell("repro", "light.h5").returncode == 0


def test_a_training_frees_its_passes_without_the_collector(monkeypatch):
    live, counts, close = weakref.WeakSet(), [], Capture.close
    monkeypatch.setattr(
        Capture, "close", lambda self: (live.add(self), counts.append(len(live)), close(self))
    )
    gc.disable()
    try:
        divergence.compare(*zoo.MODELS["cnn"](), devices=faults.PAIR, steps=12)
    finally:
        gc.enable()
    assert len(counts) > 36 and max(counts) < 12


def test_the_collector_is_left_as_it_was_found():
    before = gc.get_threshold()
    divergence.compare(*loop(3), devices="cpu,cpu")
    assert gc.get_threshold() == before


def test_a_comparison_leaves_none_of_its_passes_in_memory():
    def captures():
        gc.collect()
        return sum(type(each) is Capture for each in gc.get_objects())

    before = captures()
    divergence.compare(*loop(3), devices="cpu,cpu+dtype=float64")
    assert captures() <= before


def test_a_reshape_does_not_make_the_unwatched_check_run_backward(monkeypatch):
    runs, plain = [], TorchRunner._plain

    def noted(self, stage, backward, **options):
        runs.append(backward)
        return plain(self, stage, backward, **options)

    monkeypatch.setattr(TorchRunner, "_plain", noted)
    model, x = zoo.ending_in(lambda self, y: y.transpose(0, 1).reshape(16, 4, 2, 16) * 2)
    assert divergence.compare(model, x, devices="cpu,cpu").verdict == "identical"
    assert runs == [False] * 4  # on each side, with gradients and without


DEEP = """
import threading, torch, divergence
from tests.support import zoo

def forward(self, x):
    x = self.first(x)
    for _ in range(8000):
        x = -x
    return x

model = zoo.Net(forward, first=torch.nn.Linear(2, 2))
threading.stack_size(1 << 18)
compare = lambda: print(divergence.compare(model, torch.ones(1, 2), devices="cpu,cpu").verdict)
threading.Thread(target=compare).start()
"""


def test_a_deep_graph_is_freed_without_overflowing_the_stack(here):
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.strip()) == (0, "identical"), done.stderr
