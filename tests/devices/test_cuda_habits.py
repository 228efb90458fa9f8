"""Healthy code as people write it for a GPU. Everything here needs a CUDA device, or the stand-in."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import divergence
from divergence.sides.torch import resting
from divergence.spec import Training
from tests.support import portable, zoo
from tests.support.cases import answers
from tests.support.ways import record

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore"),
]
EXACT = "cpu,cuda+tf32=off"


@pytest.mark.parametrize(
    "zeros",
    [
        lambda: torch.zeros(32).to("cuda"),
        lambda: torch.zeros(32).cuda(),
        lambda: torch.zeros(32, device="cuda:0"),
        lambda: torch.zeros(32).to(0),
        lambda: torch.zeros(32).type(torch.cuda.FloatTensor),
    ],
)
@pytest.mark.parametrize("devices", [EXACT, "cuda+tf32=off,cpu"])
def test_code_that_names_the_gpu_runs_on_the_cpu_too(zeros, devices):
    result = divergence.compare(*zoo.around(lambda self, x: x.tanh() + zeros()), devices=devices)
    assert result.verdict == "rounding" and any("names another device" in note for note in result.notes)


@pytest.mark.parametrize(
    ("use", "is_moved"),
    [(lambda x, kept: x[:, kept.long().numpy()], False), (lambda x, kept: x * kept[:, None], True)],
)
def test_a_tensor_in_an_attribute_stays_on_the_host_unless_the_model_then_fails(use, is_moved):
    model, x = zoo.around(lambda self, x: use(x, self.kept))
    model.middle.kept = torch.arange(16.0)
    result = divergence.compare(model, x, devices=EXACT)
    assert result.verdict == "rounding" and any("were moved too" in note for note in result.notes) == is_moved


def test_a_model_that_moves_itself_to_the_gpu_still_runs_on_the_cpu():
    model = zoo.Net(lambda self, x: self.a.cuda()(x.cuda()), a=nn.Linear(8, 8))
    result = divergence.compare(model, torch.randn(4, 8), devices=EXACT)
    assert result.exit_status == 0 and any("sent to cpu" in note for note in result.notes)


def offloading(self, x):
    y = self.a.to(x.device)(x)
    self.a.cpu()
    return y


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8))),
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8).cuda())),
        lambda: nn.Sequential(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)),
        lambda: zoo.Net(offloading, a=nn.Linear(8, 8)),
    ],
)
def test_state_that_keeps_its_values_is_no_write_of_one_side(build):
    assert divergence.compare(build(), torch.randn(4, 8), devices=EXACT, backward=False).exit_status == 0


def test_adafactor_steps():
    result = divergence.compare(
        nn.Linear(8, 8), torch.randn(4, 8), devices=EXACT, steps=Training(3, "adafactor")
    )
    assert result.exit_status == 0


def test_weights_that_made_room_return_to_the_memory_that_a_state_dict_shares():
    layer = nn.Linear(8, 8).cuda()
    weight, bias = layer.state_dict()["weight"], layer.bias.detach().clone()
    with resting.on_host(layer.parameters()):
        assert layer.weight.is_cpu
    assert layer.weight.data_ptr() == weight.data_ptr() and layer.bias.equal(bias)


def ctc(scores):
    labels = torch.arange(8, device=scores.device).view(2, 4) % 5 + 1
    return F.ctc_loss(scores.log_softmax(2), labels, torch.full((2,), 12), torch.full((2,), 4))


def test_ctc_loss_may_have_its_lengths_on_the_host():
    model = zoo.Net(lambda self, x: ctc(self.a(x)), a=nn.Linear(8, 6))
    assert divergence.compare(model, torch.randn(12, 2, 8), devices=EXACT).exit_status == 0


@pytest.mark.parametrize("has_convolutions", [False, True])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_tf32_in_cudnn_hides_no_fault_in_another_layer(has_convolutions, approximate):
    def build(approximate):
        torch.manual_seed(0)
        a, b = (nn.Conv1d(32, 32, 3) if has_convolutions else nn.Linear(32, 32) for _ in range(2))
        return zoo.chain(a=a, act=nn.GELU(approximate), b=b)

    x, port = torch.randn(8, 32, 32) * 2, nn.Sequential(build(approximate))
    result = divergence.compare(build("none"), x, other=port, devices="cpu,cuda")
    assert [finding.layer for finding in result.findings] == (["act"] if approximate == "tanh" else [])
    assert result.exit_status == (approximate == "tanh")


def heavy():
    torch.manual_seed(0)
    layers = (layer for _ in range(16) for layer in (nn.Linear(1024, 1024), nn.GELU()))
    return nn.Sequential(*layers), torch.randn(4, 1024)


def peak(action):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    "job", [{"backward": False}, {}, {"train": True, "steps": Training(2, "adam", 1e-4)}]
)
def test_the_device_holds_little_more_than_the_plain_workload(job, tmp_path):
    def plain():
        model, x = heavy()
        optimizer = torch.optim.Adam(model.cuda().parameters())
        for _ in range(2):
            optimizer.zero_grad()
            with torch.set_grad_enabled(job.get("backward", True)):
                loss = model(x.cuda()).sum()
            loss.backward() if loss.requires_grad else None
            optimizer.step() if "steps" in job else None

    most = 1.25 * peak(plain)
    assert peak(lambda: divergence.compare(*heavy(), devices="cuda,cuda+tf32=on", **job)) < most
    assert peak(lambda: record(tmp_path / "a.h5", *heavy(), "cuda", light=True, **job)) < most


def test_a_model_that_is_on_the_gpu_already_stays_as_it_is():
    model, x = portable.cnn()
    before = [(p.data_ptr(), p.detach().clone()) for p in model.cuda().parameters()]
    assert divergence.compare(model, x.cuda(), devices=EXACT, train=True, steps=2).verdict == "rounding"
    assert all(p.data_ptr() == place and p.equal(old) for p, (place, old) in zip(model.parameters(), before))


# Scripts


def trained(model, x, device, scaler=None, unscales=True, factor=1.0):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01)
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(model(x.to(device).roll(step, 1)).square().mean() * factor).backward()
        scaler.step(optimizer) if unscales else optimizer.step()
        scaler.update() if unscales else None


def with_a_stray_tensor(device):
    model, x = portable.cnn()
    centred = zoo.Net(lambda self, x: self.body(x - self.mean), body=model)
    centred.mean = torch.tensor(0.5)
    trained(centred, x, device)


def flattening_its_weights(device):
    model, x = portable.bilstm()
    model.register_forward_pre_hook(lambda model, _: model.lstm.flatten_parameters())
    trained(model, x, device)


def scaling_its_loss_on_the_gpu(device, unscales=True):
    trained(
        *portable.encoder(), device, torch.amp.GradScaler(init_scale=64, enabled=device == "cuda"), unscales
    )


def on_several_batches(device):
    model, x = portable.cnn()
    with torch.no_grad():
        for shift in range(3):
            model.to(device).eval()(x.to(device) + shift)


def diffed(folder, script):
    for device in ("cuda", "cpu"):
        with divergence.record(folder / f"{device}.h5"):
            script(device)
    return divergence.diff(folder / "cuda.h5", folder / "cpu.h5", allow=["precision"])


@pytest.mark.parametrize(
    "script", [with_a_stray_tensor, flattening_its_weights, scaling_its_loss_on_the_gpu, on_several_batches]
)
def test_a_healthy_script_differs_only_by_tf32(tmp_path, script):
    result = diffed(tmp_path, script)
    assert (result.exit_status, result.header.sides[0].spec) == (0, "cuda:0"), (
        answers(result),
        result.unchecked,
    )


def test_a_loss_scale_that_is_never_undone_is_named(tmp_path):
    result = diffed(tmp_path, lambda device: scaling_its_loss_on_the_gpu(device, unscales=False))
    assert result.exit_status == 1 and any("the loss is scaled by 64" in f.detail for f in result.findings)


def test_tf32_hides_no_other_loss(tmp_path):
    result = diffed(tmp_path, lambda on: trained(*portable.cnn(), on, factor=1.05 if on == "cuda" else 1.0))
    assert result.exit_status == 1 and any("loss" in found.detail for found in result.findings)
