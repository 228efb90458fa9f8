"""Why two runs differ, and where two trainings part."""

import numpy as np
import pytest
import torch
from torch import nn

import divergence
from divergence.spec import Training
from tests.support import flaky, zoo
from tests.support.cases import answers
from tests.support.faults import PAIR, planted, scaled

ONE_THREAD = "cpu+threads=1"


def test_seeded_dropout_repeats():
    result = divergence.repeat(*zoo.bilstm(), device=ONE_THREAD, runs=3, train=True, steps=2)
    assert (result.verdict, result.repeats.outcomes, result.repeats.runs) == ("identical", 1, 3)


@pytest.mark.parametrize("steps", [None, 3])
def test_the_varying_op_is_named_with_its_remedy(steps):
    with flaky.atomics():
        result = divergence.repeat(*flaky.big_batch_cnn(), device=ONE_THREAD, runs=4, steps=steps)
    assert answers(result) == [("down", "backward", "nondeterministic", "convolution_backward")]
    assert result.repeats.outcomes > 1 and 0 < result.repeats.spread.rel < 1e-5
    assert result.repeats.spread.ulp.max > 0
    assert result.repeats.remedy == ("deterministic=on",) and result.repeats.slowdown > 0


def test_two_causes_are_both_named_and_need_two_remedies():
    def racing(run, *args):
        return run(*args) * (1 + np.random.default_rng().uniform(1e-6, 1e-5))

    with flaky.atomics(), planted("softplus", racing, active=lambda x: torch.get_num_threads() > 1):
        result = divergence.repeat(*flaky.big_batch_cnn(), device="cpu+threads=2", runs=4)
    assert [found[3] for found in answers(result)] == ["softplus", "convolution_backward"]
    assert set(result.repeats.remedy) == {"deterministic=on", "threads=1"}


def test_hash_order_shows_only_in_fresh_processes(here, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    result = divergence.repeat("tests.support.flaky:hash_order", device=ONE_THREAD, runs=2)
    assert answers(result) == [("merge", "forward", "nondeterministic", None)]
    assert result.repeats.remedy == ("hashseed=0",)


def _torch_noise(self, x):
    generator = torch.Generator()
    generator.seed()
    return x + torch.randn(x.shape, generator=generator)


def _numpy_noise(self, x):
    return x + torch.from_numpy(np.random.default_rng().standard_normal(x.shape, np.float32))


@pytest.mark.parametrize("noise", [_torch_noise, _numpy_noise])
def test_an_unseeded_generator_is_random_not_nondeterministic(noise):
    model = zoo.chain(a=nn.Linear(8, 8), noise=zoo.Net(noise), b=nn.Linear(8, 2))
    assert answers(divergence.repeat(model, torch.randn(4, 8), runs=2)) == [
        ("noise", "forward", "random", None)
    ]


def test_the_layer_after_a_parents_noise_is_not_blamed():
    model = zoo.Net(
        lambda self, x: self.b(_numpy_noise(self, self.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 2)
    )
    assert answers(divergence.repeat(model, torch.randn(4, 8), runs=2)) == [("", "forward", "random", None)]


def test_ops_without_a_deterministic_version_are_named():
    def forward(self, x):
        return torch.zeros(3).put_(torch.tensor([0, 1]), x.flatten()[:2].detach()).sum() + x

    model, x = flaky.big_batch_cnn()
    with flaky.atomics():
        result = divergence.repeat(zoo.chain(cnn=model, put=zoo.Net(forward)), x, device=ONE_THREAD, runs=3)
    assert result.repeats.no_deterministic_version == ("put_",)


@pytest.mark.parametrize(
    "optimizer", ["sgd+momentum=0.9", "adamw+weight_decay=0.1", "adam+fused=on", "rmsprop"]
)
@pytest.mark.parametrize("devices", [PAIR, "cpu,cpu+dtype=bfloat16"])
def test_drift_over_steps_is_rounding_and_has_a_control(optimizer, devices):
    rate = 0.5 if optimizer.startswith("sgd") else 0.01  # bfloat16 would lose smaller steps
    result = divergence.compare(
        *zoo.bilstm(), devices=devices, train=True, steps=Training(4, optimizer, lr=rate, clip=1.0)
    )
    assert (result.verdict, result.first_bits.step) == ("rounding", 0), answers(result)
    curves = result.curves
    assert curves.losses[0][-1] != curves.losses[0][0]
    assert curves.weight_gap[-1] > 0 and curves.control_weight_gap[-1] > 0
    assert curves.weight_gap[0] < (1e-4 if devices == PAIR else 0.05)


def test_a_fault_that_starts_late_is_found_and_its_step_is_kept(tmp_path):
    model, x = zoo.cnn()
    start = model.head.weight.detach().clone()
    with planted("addmm", scaled(1.001), lambda bias, x, weight: not torch.equal(weight.T, start)):
        result = divergence.compare(model, x, devices=PAIR, train=True, steps=4, output=tmp_path / "r.h5")
    assert [(f.layer, f.step, f.op.name) for f in result.findings] == [("head", 1, "addmm")]
    with divergence.open_trace(result.path) as trace:
        assert trace.tensor("head", step=1, side=1).shape == (4, 10)
        with pytest.raises(divergence.DivergenceError, match="sketch or checksum"):
            trace.tensor("head", step=3)


def test_the_update_is_judged_not_the_weights():
    def lazy(run, parameter, gradient):  # moves half as far, which the weights' own rounding would hide
        return run(parameter, gradient / 2 if parameter.shape == (10, 32) else gradient)

    with planted("add_.Tensor", lazy):
        result = divergence.compare(*zoo.cnn(), devices=PAIR, steps=Training(2, lr=1e-5))
    assert [(f.layer, f.phase, f.step, f.side) for f in result.findings] == [("head", "optimizer", 0, 1)]


def test_targets_losses_and_batches_come_from_files(here, verdict):
    torch.save([(torch.randn(4, 3, 16, 16), torch.randint(10, (4,))) for _ in range(3)], "batches.pt")
    options = ["--steps", "4", "--batches", "batches.pt", "--loss", "cross_entropy", "--optimizer", "adam"]
    assert verdict("compare", "tests.support.zoo:cnn", "--devices", PAIR, *options)[0] == 0
    assert verdict("record", "tests.support.zoo:cnn", "-o", "a.h5", *options)[0] == 0
    status, report = verdict(
        "compare", "tests.support.zoo:cnn", "--against", "a.h5", "--batches", "batches.pt"
    )
    assert (status, report["verdict"]) == (0, "identical")


@pytest.mark.parametrize(
    "options",
    [
        ["--lr", "1"],
        ["--steps", "2", "--no-backward"],
        ["--steps", "2", "--optimizer", "magic"],
        ["--steps", "2", "--loss", "nice"],
    ],
)
def test_bad_training_options_are_refused(verdict, options):
    assert verdict("compare", "tests.support.zoo:cnn", "--devices", "cpu,cpu", *options) == (2, None)


def test_a_draw_in_eval_mode_is_found_although_the_seeds_hide_it():
    noisy = zoo.Net(lambda self, x: nn.functional.dropout(x, 0.5))
    result = divergence.repeat(nn.Sequential(nn.Linear(4, 4), noisy), torch.ones(8, 4), runs=2)
    assert [(f.layer, f.cause, f.confirmed) for f in result.findings] == [("1", "random", True)]


def test_weights_that_differ_from_load_to_load_are_found(here):
    result = divergence.repeat("tests.support.flaky:uninitialised", device=ONE_THREAD, runs=2)
    assert [(finding.layer, finding.reason) for finding in result.findings] == [("scale", "weights_vary")]


@pytest.mark.parametrize(("rate", "expected"), [(2e-5, ["lost_updates"]), (2e-2, [])])
def test_steps_that_are_too_small_for_bfloat16_are_found(rate, expected):
    torch.manual_seed(0)
    model, x = zoo.chain(a=nn.Linear(16, 32), act=nn.Tanh(), b=nn.Linear(32, 8)), torch.randn(8, 16)
    result = divergence.compare(
        model, x, devices="cpu,cpu+dtype=bfloat16", steps=Training(3, "adam", lr=rate)
    )
    assert ([finding.reason for finding in result.findings], result.exit_status) == (expected, len(expected))
