"""What GPUs are documented to compute, on the stand-in alone. That is no GPU, so it tests only us."""

import pytest
import torch
from torch import nn

import divergence
from tests.support import zoo
from tests.support.cases import answers
from tests.support.catalogue import checked
from tests.support.faults import GradientTimes

standin = pytest.importorskip("standin", reason="runs under `make test-standin`")
EXACT = "cpu,cuda+tf32=off"


def test_winograd_beside_exact_zeros_is_rounding(monkeypatch):
    monkeypatch.setenv("STANDIN_CONV", "winograd")
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(n, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for n in (1, 8)]
    x = nn.functional.pad(torch.rand(4, 1, 5, 5), (3, 12, 9, 6))
    assert divergence.compare(nn.Sequential(*blocks[0], *blocks[1]), x, devices=EXACT).exit_status == 0


def test_an_inexact_algorithm_is_named_with_its_switch(monkeypatch):
    monkeypatch.setenv("STANDIN_CONV", "winograd13")
    torch.manual_seed(0)
    model, x = zoo.chain(wide=nn.Conv2d(16, 16, 5, padding=2)), torch.randn(2, 16, 18, 18)
    (finding,) = divergence.compare(model, x, devices=EXACT).findings
    assert (finding.reason, finding.cause, finding.fix.switch) == (
        "inexact_algorithm",
        "precision",
        "cudnn=off",
    )


def test_a_convolution_that_is_wrong_only_under_cudnn_is_no_inexact_algorithm(monkeypatch):
    def wrong(*args, real=standin.KERNELS["_convolution"]):
        return real(*args) * (1.001 if torch.backends.cudnn.enabled else 1)

    monkeypatch.setitem(standin.KERNELS, "_convolution", wrong)
    result = divergence.compare(zoo.chain(a=nn.Conv2d(8, 8, 3)), torch.randn(2, 8, 9, 9), devices=EXACT)
    assert answers(result) == [("a", "forward", "kernel", "convolution")]


def test_subnormal_numbers_may_be_flushed(monkeypatch):
    monkeypatch.setenv("STANDIN_FLUSH", "1")
    torch.manual_seed(0)
    model = zoo.chain(
        a=nn.Linear(16, 16, bias=False),
        b=nn.Linear(16, 16),
        shrink=zoo.Net(lambda self, x: GradientTimes.apply(x, 1e-36)),
    )
    assert answers(divergence.compare(model, torch.randn(8, 16), devices=EXACT)) == []


def test_a_division_by_the_reciprocal_that_changes_a_bin_is_a_tie():
    model = zoo.Net(lambda self, x: self.table((x / 41).long()), table=nn.Embedding(32, 8))
    result = divergence.compare(model, torch.arange(1000).view(10, 100), devices=EXACT)
    assert [(finding.layer, finding.cause) for finding in result.findings] == [("", "tie")]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda x: x, []),
        (lambda x: (x.view(torch.int32) & ~0x1FFF).view(torch.float32), [("own_kernel_precision", True)]),
        (lambda x: x * 1.0002, [("kernel", False)]),
    ],
)
def test_a_kernel_of_a_layers_own(spoil, expected):
    def forward(self, x):
        if not x.is_cuda:
            return x @ self.child.weight
        result = torch.empty_like(x)
        standin.launch(lambda result, x, w: result.copy_(spoil(x) @ spoil(w)), result, x, self.child.weight)
        return result

    torch.manual_seed(0)
    model = zoo.chain(fast=zoo.Net(forward, child=nn.Linear(64, 64, bias=False)))
    result = divergence.compare(model, torch.randn(16, 64), devices=EXACT, backward=False)
    assert [(finding.reason, finding.confirmed) for finding in result.findings] == expected


def test_a_check_tells_tf32_from_what_varies_and_names_the_cure(monkeypatch):
    monkeypatch.setenv("STANDIN_ATOMICS", "1")
    result = checked(monkeypatch, "cuda", "conv2d 3x3", "relu")
    found = [(e.name, e.status, e.cure) for e in result.checked if e.dtype == "float32"]
    assert found == [("conv2d 3x3", "tf32", "cudnn_deterministic=on"), ("relu", "right", None)]


def test_a_script_whose_model_just_fits_is_checked_in_full(shell, here):
    script = "import torch\nlayers = [torch.nn.Linear(256, 256) for _ in range(16)]\n"
    script += "with torch.no_grad():\n    torch.nn.Sequential(*layers).cuda()(torch.ones(2, 256).cuda())\n"
    (here / "fits.py").write_text(script)
    done = shell("run", "-o", "a.h5", "fits.py", STANDIN_MEMORY=str(1.25 * 16 * 257 * 256 * 4))
    with divergence.open_trace("a.h5") as trace:
        recording = trace.recording(trace.keys[0])
    assert all(call.checked for call in recording.calls) and recording.outputs()[0].control, done.stderr


def large_activations():
    torch.manual_seed(0)
    layers = {
        f"{kind}{n}": nn.Conv2d(4, 4, 3, padding=1) if kind == "conv" else nn.Tanh()
        for n in range(6)
        for kind in ("conv", "tanh")
    }
    return zoo.chain(**layers, pool=nn.AdaptiveAvgPool2d(1)), torch.randn(4, 4, 64, 64)


@pytest.mark.parametrize(("devices", "most"), [(EXACT, 2.0), ("cuda,cuda+autocast=bfloat16", 3.0)])
def test_a_healthy_side_is_measured_on_its_device(devices, most):
    model, x = large_activations()
    before = standin.counts()["to_host"]
    assert divergence.compare(model, x, devices=devices).verdict == "rounding"
    assert standin.counts()["to_host"] - before < most * 12 * x.nbytes


def one_wrong_element(x):
    y = x.tanh()
    y.view(-1)[12345] += 0.01
    return y


def plant(monkeypatch, op, wrong, right):
    standin.kernel(op, right)
    monkeypatch.setitem(standin.KERNELS, op, wrong)


@pytest.mark.parametrize("wrong", [one_wrong_element, lambda x: x.tanh() * 1.0001])
@pytest.mark.parametrize(("op", "right"), [(None, None), ("sub.Tensor", torch.sub), ("max", torch.max)])
def test_a_fault_is_found_though_the_device_that_measures_it_is_broken(wrong, op, right, monkeypatch):
    plant(monkeypatch, "tanh", wrong, torch.tanh)
    if op:
        plant(monkeypatch, op, lambda *args, **kwargs: right(*args, **kwargs) * 0, right)
    result = divergence.compare(*large_activations(), devices=EXACT, backward=False)
    assert answers(result)[0] == ("tanh0", "forward", "kernel", "tanh")
