"""Recording changes no bit."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import divergence
from tests.support import zoo

SCRIPT = Path(__file__).parent / "scripts" / "module_samples.py"


def test_pytorchs_module_samples_give_the_same_bits_as_alone(shell):
    alone = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True)
    lines = alone.stdout.splitlines()
    assert sum(not line.endswith("refused") for line in lines) > 1000
    assert shell("run", "--steps", len(lines), "-o", "a.h5", SCRIPT).stdout.splitlines() == lines
    with divergence.open_trace("a.h5") as trace:
        assert len(trace.keys) == len(lines)


@torch.library.custom_op("tests::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


@torch.no_grad()
def test_autocast_reaches_into_a_custom_op(tmp_path):
    model, x = (
        zoo.Net(lambda self, x: product(x, self.weight), weight=nn.Parameter(torch.randn(4, 4))),
        torch.randn(4, 4),
    )
    with torch.autocast("cpu"):
        alone = model(x)
    with divergence.record(tmp_path / "a.h5"), torch.autocast("cpu"):
        recorded = model(x)
    assert alone.dtype == recorded.dtype == torch.bfloat16 and alone.equal(recorded)


@pytest.mark.parametrize("first", [nn.Identity(), nn.Linear(32, 32)])
def test_a_fused_encoder_under_autocast_is_checked_and_compared(tmp_path, first):
    model = nn.Sequential(first, nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)).eval()
    x = torch.randn(2, 5, 32)
    with divergence.record(tmp_path / "a.h5") as recorded, torch.autocast("cpu"), torch.no_grad():
        model(x)
    assert (recorded.result.findings, recorded.result.coverage) == ([], 1)
    result = divergence.compare(model, x, devices="cpu,cpu+autocast=bfloat16", backward=False)
    assert result.verdict == "rounding"


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "cond", "pinv"])
@pytest.mark.parametrize("gradients", [False, True])
def test_linear_algebra_gives_the_same_bits_and_is_checked(tmp_path, name, gradients):
    torch.manual_seed(0)
    model = zoo.Net(lambda self, x: getattr(torch.linalg, name)(self.a(x)), a=nn.Linear(40, 40))
    x = torch.randn(40, 40)
    with torch.set_grad_enabled(gradients):
        alone = model(x)
        with divergence.record(tmp_path / "a.h5") as recorded:
            y = model(x)
            assert y.equal(alone)
            y.sum().backward() if gradients else None
    assert (recorded.result.findings, recorded.result.coverage) == ([], 1)
    assert divergence.compare(model, against=tmp_path / "a.h5").exit_status == 0
