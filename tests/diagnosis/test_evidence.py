"""Agreement needs evidence: results that no layer explains, and comparisons in which nothing was tested."""

import pytest
import torch
from torch import nn

import divergence
from divergence.diagnosis.checks import loss_ops
from divergence.diagnosis.checks.growth import GrowthCheck
from divergence.diagnosis.checks.replay import ReplayCheck
from divergence.errors import ReplayError
from divergence.sides.torch.runner import TorchRunner
from divergence.spec import Training
from tests.support import zoo
from tests.support.faults import PAIR, GradientTimes, faulty, planted, scaled
from tests.support.ways import WAYS, compared


def blocked_by(result):
    return " ".join(f"{item.what}: {item.reason}" for item in result.unchecked if item.essential)


def many_slight_errors(spoil):
    """Each layer is off by less than the least limit."""
    torch.manual_seed(0)
    layers = [zoo.Net(lambda self, x: spoil(x, 1 + 7e-6 * faulty())) for _ in range(150)]
    return nn.Sequential(nn.Linear(16, 16), *layers), torch.randn(8, 16)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("spoil", [torch.mul, GradientTimes.apply])
def test_errors_that_add_up_are_not_agreement(spoil, way, tmp_path):
    result = compared(way, tmp_path, many_slight_errors(spoil))
    assert (result.findings, result.verdict) == ([], "inconclusive")
    assert "further apart than simulated rounding takes them" in blocked_by(result)


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_in_the_loss_is_not_agreement(way, tmp_path, unchecked_loss):
    with planted("mse_loss_backward", scaled(1.5)):
        result = compared(way, tmp_path, zoo.around(lambda self, x: x.tanh()), steps=2)
    assert result.exit_status and (result.findings or "gradient" in blocked_by(result))


@pytest.mark.parametrize("way", WAYS)
def test_weights_that_part_between_the_passes_are_not_agreement(way, tmp_path):
    with planted("linalg_vector_norm", scaled(2.0)):  # so clipping takes another size
        result = compared(way, tmp_path, zoo.around(lambda self, x: x.tanh()), steps=Training(1, clip=0.01))
    assert result.exit_status == 2 and "the update of" in blocked_by(result)


@pytest.fixture
def unchecked_loss(monkeypatch):
    """Only the results can then show a fault in the loss."""
    monkeypatch.setattr(loss_ops, "of_both_sides", lambda pair: [])


def test_tf32_that_is_allowed_does_not_switch_the_guard_off(unchecked_loss):
    with planted("mse_loss_backward", scaled(1.5)):
        result = divergence.compare(
            *zoo.around(lambda self, x: x.tanh()),
            devices=f"{PAIR}+tf32=emulate",
            steps=1,
            allow=["precision"],
        )
    assert ([finding.cause for finding in result.findings], result.exit_status) == (["precision"], 2)


@pytest.mark.parametrize("way", WAYS)
def test_a_judge_that_says_nothing_settles_nothing(way, tmp_path, monkeypatch):
    monkeypatch.setattr(ReplayCheck, "run", lambda *_, **__: None)
    monkeypatch.setattr(GrowthCheck, "run", lambda *_, **__: None)
    result = compared(way, tmp_path, zoo.cnn(), sides=("cpu", "cpu+dtype=float64"))
    assert result.verdict == "inconclusive" and result.coverage < 0.5


@pytest.mark.parametrize("way", ["compare", "diff"])
@pytest.mark.parametrize("optimizer", ["sgd+momentum=0.9", "adam"])
def test_a_healthy_training_agrees_however_far_it_drifts(way, optimizer, tmp_path):
    result = compared(way, tmp_path, zoo.cnn(), train=True, steps=Training(12, optimizer, lr=0.03))
    assert (result.verdict, result.curves.weight_gap[-1] > 0) == ("rounding", True)
    assert result.curves.weight_gap[-1] < result.curves.control_weight_gap[-1]


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_batch_tests_nothing(way, tmp_path):
    assert "empty" in blocked_by(compared(way, tmp_path, (nn.Linear(4, 4), torch.ones(0, 4))))


@pytest.mark.parametrize("way", WAYS)
def test_outputs_that_are_all_inf_test_nothing(way, tmp_path):
    result = compared(way, tmp_path, zoo.ending_in(lambda self, y: y + torch.inf), sides=("cpu", "cpu"))
    assert result.verdict == "inconclusive" and "inf or NaN" in blocked_by(result)


def test_a_training_that_turns_nan_is_not_identical():
    training = {"steps": Training(4, lr=1e30)}
    model, x = zoo.around(lambda self, x: x)
    for result in (
        divergence.compare(model, x, devices="cpu,cpu", **training),
        divergence.repeat(model, x, runs=2, **training),
    ):
        assert result.verdict == "inconclusive" and "in later steps" in blocked_by(result)


def test_an_error_from_outside_the_selected_layers_is_not_called_amplified():
    model, x = zoo.around(lambda self, x: x * (1 + faulty()))
    result = divergence.compare(model, x, devices=PAIR, layers=["b"])
    assert (result.findings, result.verdict) == ([], "inconclusive")


@pytest.mark.parametrize("seed", range(3))
def test_adam_may_take_a_whole_step_on_a_gradient_that_is_all_rounding(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 64))
    steps = Training(2, "adam", loss="cross_entropy")
    result = divergence.compare(
        model, torch.randn(32, 16), devices="cpu,cpu+autocast=bfloat16", train=True, steps=steps
    )
    assert result.exit_status == 0


def test_a_call_that_nothing_judged_blocks_agreement_by_itself(monkeypatch):
    monkeypatch.setattr(
        ReplayCheck,
        "_examine",
        lambda check, line, entries: check._ledger.agree(line, 0, 0) or [] if line[0].layer != "mix" else [],
    )
    result = divergence.compare(*zoo.cnn(), devices="cpu,cpu+dtype=float64")
    assert blocked_by(result) == "mix: nothing compared it"


def test_without_a_control_gross_results_are_not_taken_on_trust(monkeypatch, unchecked_loss):
    def no_control(*_):
        raise ReplayError("as if it failed")

    monkeypatch.setattr(TorchRunner, "control", no_control)
    with planted("mse_loss_backward", scaled(3)):
        result = divergence.compare(*zoo.around(lambda self, x: x.tanh()), devices=PAIR, steps=1)
    assert "another sign or size" in blocked_by(result)


def test_a_parameter_that_only_one_side_trains_is_not_agreement(tmp_path):
    laptop = zoo.cnn()
    laptop[0].head.bias.requires_grad_(False)
    assert "head.bias" in blocked_by(compared("diff", tmp_path, zoo.cnn(), laptop))
