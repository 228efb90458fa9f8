"""What MPS has and the stand-in for CUDA lacks, on a simulated device: no float64, and its own `linear`."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

MODELS = ["cnn", "transformer", "stateful"]
SCRIPT = f"""
import json, threading, torch, divergence
from divergence import cli
from tests.support import sim
from tests.support.cases import answers

found = {{}}
for name in {MODELS}:
    result = divergence.compare(*getattr(sim, name)(), devices="cpu,sim", train=True)
    found[name] = [result.verdict, result.coverage]
found["steps"] = divergence.compare(*sim.cnn(), devices="sim,cpu", train=True, steps=3).verdict
found["own thread"] = sim.THREADS[sim.aten.linear_backward.default] is not threading.main_thread()
try:
    divergence.compare(*sim.cnn(), devices="cpu,sim+dtype=float64")
except divergence.DivergenceError as error:
    found["float64"] = str(error)
linear = torch.nn.Sequential(torch.nn.Linear(64, 48)), torch.randn(32, 64)
for devices in ("cpu,cpu+tf32=emulate", "cpu,sim+tf32=emulate", "cpu+tf32=emulate,sim+tf32=emulate"):
    result = divergence.compare(*linear, devices=devices)
    found[devices] = [result.verdict, answers(result)]
sim.FAULTS[sim.aten.linear_backward.default] = lambda found, _: (found[0], found[1] * 1.01, found[2])
finding = divergence.compare(*linear, devices="cpu,sim").findings[0]
found["linear_backward"] = [finding.cause, finding.op.name, finding.op.error and finding.op.error.rel]
sim.FAULTS.clear()
for devices in ("cpu,sim", "sim,cpu"):
    result = divergence.compare(*sim.faulty_cnn(), devices=devices)
    found[devices] = [answers(result), [finding.side for finding in result.findings]]
cli.run(["record", "tests.support.sim:faulty_cnn", "--device", "sim", "-o", "sim.h5"])
open("found.json", "w").write(json.dumps(found))
"""
FAULTS = [["down", "forward", "kernel", "convolution"], ["", "backward", "kernel", "softplus_backward"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim")
    subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=folder, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    return folder


@pytest.fixture
def found(folder):
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_healthy_models_agree_with_shared_dropout(found, name):
    assert found[name] in (["identical", 1.0], ["rounding", 1.0])


def test_training_steps_agree(found):
    assert found["steps"] in ("identical", "rounding")


def test_the_device_has_a_backward_thread_and_no_float64(found):
    assert found["own thread"] and "Choose another dtype" in found["float64"]


def test_tf32_is_emulated_in_a_linear_kernel_as_in_addmm(found):
    for devices, op in (("cpu,cpu+tf32=emulate", "addmm"), ("cpu,sim+tf32=emulate", "linear")):
        assert found[devices][1][0] == ["0", "forward", "precision", op]
    assert found["cpu+tf32=emulate,sim+tf32=emulate"] in (["identical", []], ["rounding", []])


def test_a_backward_kernel_that_the_cpu_lacks_is_judged_in_float64(found):
    assert found["linear_backward"] == ["kernel", "linear_backward", pytest.approx(0.01, rel=0.05)]


def test_faults_are_placed_whichever_side_the_device_is(found):
    assert found["cpu,sim"] == [FAULTS, [1, 1]]
    assert found["sim,cpu"] == [FAULTS, [0, 0]]


def test_its_trace_is_judged_where_the_device_does_not_exist(folder, verdict):
    _, report = verdict("compare", "tests.support.zoo:cnn", "--against", folder / "sim.h5")
    assert [[f["layer"], f["pass"], f["cause"], f["op"]] for f in report["findings"]] == FAULTS
