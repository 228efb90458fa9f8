"""A real second device: torchvulkan's compute shaders, on Mesa's software driver. It is no GPU.

Plain torch can abort as it exits after a backward pass there, so each command has a process of its own.
"""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.conftest import needs

needs("torchvulkan")
PLUGIN = ("--import", "torchvulkan")


@pytest.fixture
def reported(shell, here):
    def run(*words):
        done = shell(*words, *PLUGIN, "--json", "report.json", "-o", "result.h5")
        assert (here / "report.json").exists(), done.stderr
        return json.loads((here / "report.json").read_text())

    return run


@pytest.mark.parametrize("model", ["cnn", "encoder"])
def test_a_healthy_training_is_rounding(reported, model):
    report = reported(
        "compare", f"tests.support.portable:{model}", "--devices", "cpu,vulkan", "--train", "--steps", 2
    )
    assert report["verdict"] == "rounding", report["findings"]


def test_its_generator_is_seeded_in_every_process(reported):
    report = reported("repeat", "tests.support.zoo:fixture", "--device", "vulkan", "--train", "--runs", 2)
    assert (report["verdict"], report["repeats"]["fresh"]) == ("identical", 1)


def test_its_wrong_tanh_is_confirmed_and_reproduced(reported, shell):
    torch.save(nn.Sequential(nn.Tanh()), "model.pt")
    torch.save(torch.linspace(1e-6, 1e-4, 32), "batch.pt")
    (finding,) = reported("compare", "model.pt", "--input", "batch.pt", "--devices", "cpu,vulkan")["findings"]
    assert (finding["op"], finding["side"], finding["confirmed"]) == ("tanh", 1, True)
    assert shell("repro", "result.h5", "-o", "repro", *PLUGIN).returncode == 0
    done = subprocess.run([sys.executable, "repro/repro.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr


MODELS = """
import torch
from tests.support import zoo

def branching():
    return zoo.around(lambda self, x: x if x.is_cpu else x * 1.0002)

def falling_back():
    return zoo.around(lambda self, x: x.topk(8).values)

def eigenvalues():
    torch.manual_seed(0)
    return zoo.Net(lambda self, x: torch.linalg.eigvals(x).abs()), torch.randn(4, 4)
"""


@pytest.mark.parametrize(
    ("model", "causes", "notes"),
    [
        ("branching", ["code"], []),
        ("eigenvalues", ["tie"], []),
        ("falling_back", [], ["These ops have no kernel on vulkan, and ran on the CPU: topk."]),
    ],
)
def test_what_differs_without_a_wrong_kernel(reported, here, model, causes, notes):
    (here / "models.py").write_text(MODELS)
    report = reported("compare", f"models.py:{model}", "--devices", "cpu,vulkan", "--no-backward")
    assert [finding["cause"] for finding in report["findings"]] == causes and set(notes) <= set(
        report["notes"]
    )
