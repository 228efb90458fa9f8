"""`make test-gpu`. Everything here needs a CUDA device, or the stand-in, and skips without one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence import commands
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec
from tests.support import zoo
from tests.support.cases import answers
from tests.support.faults import planted, scaled, weight_is

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
EXACT = "cpu,cuda+tf32=off"


@pytest.mark.parametrize("name", ["cnn", "bilstm", "transformer"])
def test_healthy_models_are_rounding_with_tf32_off(name):
    result = divergence.compare(*zoo.MODELS[name](), devices=EXACT)
    assert (result.verdict, result.coverage) == ("rounding", 1.0), answers(result)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_awkward_models_agree_in_train_mode(name):
    result = divergence.compare(*zoo.MODELS[name](), devices=EXACT, train=True)
    assert (answers(result), result.exit_status) == ([], 0)


def wide_cnn():
    torch.manual_seed(0)
    layers = {name: nn.Conv2d(64, 64, 3, padding=1) for name in "abc"}
    return zoo.chain(norm=nn.BatchNorm2d(64), **layers), torch.randn(8, 64, 32, 32)


def needs_tf32():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")


def test_default_tf32_is_found_at_the_first_convolution_that_uses_it():
    needs_tf32()
    model, x = wide_cnn()
    (finding,) = divergence.compare(model, x, devices="cpu,cuda").findings
    with torch.no_grad():
        x = model.eval().norm(x)
        exact = F.conv2d(x.double(), model.a.weight.double(), model.a.bias.double(), padding=1)
        plain = F.conv2d(x.cuda(), model.a.weight.cuda(), model.a.bias.cuda(), padding=1).cpu()
    assert (plain - exact).norm() > 5e-5 * exact.norm(), "cuDNN chose a kernel without TF32"
    assert (finding.layer, finding.cause, finding.side, finding.setting) == ("a", "precision", 1, "tf32")


def test_a_cuda_trace_shows_tf32_to_the_cpu(tmp_path):
    needs_tf32()
    path = tmp_path / "cuda.h5"
    commands.record_side(commands.Request(path), Live(*wide_cnn()), Job(), SideSpec("cuda"), False, 0)
    (finding,) = divergence.compare(wide_cnn()[0], against=path).findings
    assert (finding.layer, finding.cause, finding.side) == ("a", "precision", 0)


@pytest.mark.parametrize("devices", [EXACT, "cpu,cuda"])
def test_a_planted_fault_is_placed(devices):
    with planted(
        "convolution", scaled(1.0002), weight_is(24, 16), "CUDA", lambda x: x.dtype == torch.float32
    ):
        result = divergence.compare(*zoo.cnn(), devices=devices)
    assert [found for found in answers(result) if found[2] != "precision"] == [
        ("down", "forward", "kernel", "convolution")
    ]


def test_dropout_draws_are_shared(tmp_path):
    result = divergence.compare(*zoo.bilstm(), devices=EXACT, train=True, output=tmp_path / "r.h5")
    with divergence.open_trace(result.path) as trace:
        dropped = [trace.tensor("drop", side=side) == 0 for side in (0, 1)]
    assert result.verdict == "rounding"
    assert (dropped[0] == dropped[1]).all() and 0.3 < dropped[0].mean() < 0.7


@pytest.mark.parametrize("name", ["cnn", "attention", "transformer"])
def test_autocast_is_rounding(name):
    result = divergence.compare(*zoo.MODELS[name](), devices=f"{EXACT}+autocast=float16")
    assert result.verdict == "rounding", answers(result)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layers", [1, 2])
def test_dropout_in_a_cudnn_rnn_is_no_finding(layers):
    result = divergence.compare(
        nn.LSTM(8, 8, layers, dropout=0.5), torch.randn(5, 3, 8), devices=EXACT, train=True
    )
    assert result.verdict == "rounding", answers(result)


def test_training_drift_is_rounding():
    result = divergence.compare(*zoo.bilstm(), devices=EXACT, train=True, steps=10)
    assert result.verdict == "rounding", answers(result)


def _index_add(self, x):
    rows = torch.arange(len(x), device=x.device) % 7
    return x.new_zeros(7, x.shape[1]).index_add(0, rows, x)


RACES = {
    "convolution backward": lambda: (nn.Conv2d(16, 16, 5), torch.randn(32, 16, 48, 48)),
    "max-pool backward": lambda: (nn.AdaptiveMaxPool2d(23), torch.randn(16, 16, 32, 32)),
    "bilinear upsampling backward": lambda: (
        nn.Upsample(scale_factor=3, mode="bilinear"),
        torch.randn(8, 16, 32, 32),
    ),
    "index_add": lambda: (zoo.Net(_index_add), torch.randn(50_000, 16)),
    "cuDNN LSTM": lambda: (nn.LSTM(64, 128, 2), torch.randn(100, 32, 64)),
}


def plain_outcomes(layer, x, runs):
    layer, outcomes = layer.cuda().train(), set()
    for _ in range(runs):
        leaf = x.cuda().requires_grad_()
        y = layer(leaf)
        y = y[0] if isinstance(y, tuple) else y
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).cuda()
        results = [y, *torch.autograd.grad(y, [leaf, *layer.parameters()], upstream)]
        outcomes.add(b"".join(t.detach().cpu().numpy().tobytes() for t in results))
    return len(outcomes)


@pytest.mark.parametrize("name", RACES)
def test_repeat_agrees_with_a_plain_repeat_of_the_op(name):
    torch.manual_seed(0)
    layer, x = RACES[name]()
    result = divergence.repeat(zoo.chain(before=nn.Tanh(), op=layer), x, device="cuda", runs=12, train=True)
    blamed = {(finding.layer, finding.cause) for finding in result.findings}
    outcomes = plain_outcomes(layer, x.tanh(), 48)
    assert blamed <= {("op", "nondeterministic")}
    if outcomes == 1 or outcomes > 12:  # an op that seldom varies may show in only one of two samples
        assert bool(blamed) == (outcomes > 1)
