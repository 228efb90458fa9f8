"""`divergence check`."""

import json

import pytest
import torch

import divergence
from divergence import cli
from tests.support import flaky
from tests.support.catalogue import checked, only
from tests.support.faults import FAULTY, planted, scaled

pytestmark = pytest.mark.filterwarnings("ignore")


def statuses(result):
    return {each.name: each.status for each in result.checked if each.dtype == "float32"}


@pytest.mark.slow
def test_the_whole_catalogue_is_right_on_other_kernels_and_fits_a_ticket(verdict, here):
    status, report = verdict("check", "--device", FAULTY, "-o", "check.h5")
    assert (status, {each["status"] for each in report["checked"]}, report["unchecked"]) == (0, {"right"}, [])
    assert all(0 <= each["share"] <= 1 for each in report["checked"]) and len(report["checked"]) > 500
    assert (here / "check.h5").stat().st_size < 5e6


@pytest.mark.parametrize(
    ("entry", "op", "when"),
    [
        ("mm", "mm", lambda a, b: not a.is_contiguous()),
        ("mm", "mm", lambda a, b: a.shape[1] > 1000),
        ("max_pool2d", "max_pool2d_with_indices_backward", lambda _, x, *rest: x.stride(1) == 1),
        ("softmax", "_softmax", lambda x, *_: bool(x.isinf().any())),
        ("tanh", "tanh", lambda x: bool(x.abs().max() < 0.01)),
        ("exp", "exp", lambda x: bool(x.max() > 4.5)),
        ("cross_entropy", "nll_loss_backward", lambda _, x, labels, *rest: bool((labels < 0).any())),
    ],
)
def test_a_fault_that_needs_unusual_operands_is_found(monkeypatch, entry, op, when):
    with planted(op, scaled(1.001), when):
        result = checked(monkeypatch, FAULTY, entry, "relu")
    assert statuses(result) == {entry: "wrong", "relu": "right"}
    assert (result.findings[0].op.name, result.findings[0].side, result.exit_status) == (op, 1, 1)


def test_a_wrong_step_of_an_optimizer_is_found(monkeypatch):
    with planted("addcdiv_", lambda run, x, a, b, **named: run(x, a * 1.01, b)):
        result = checked(monkeypatch, FAULTY, "adam", "sgd")
    assert statuses(result) == {"adam": "wrong", "sgd": "right"} and result.findings[0].phase == "optimizer"


def lacking(run, *args):
    raise NotImplementedError("there is no kernel for that")


def test_what_the_device_lacks_stops_nothing(monkeypatch):
    with planted("erf", lacking), planted("tanh", lacking, lambda x: not x.is_contiguous()):
        result = checked(monkeypatch, FAULTY, "erf", "tanh", "relu")
    assert (statuses(result), result.exit_status) == (
        {"erf": "lacking", "tanh": "lacking", "relu": "right"},
        0,
    )
    assert (result.checked[3].lacking, result.checked[3].share) == (["transposed", "channels last"], 0)


def test_a_device_that_runs_nothing_is_not_right(monkeypatch):
    with planted("erf", lacking):
        assert checked(monkeypatch, f"{FAULTY}+dtype=float32", "erf").exit_status == 2


def test_what_varies_is_named_with_its_cure(monkeypatch):
    with flaky.atomics(16, 16):
        (first, *_) = checked(monkeypatch, "cpu+threads=1+dtype=float32", "conv2d 3x3").checked
    assert (first.status, first.varies, first.cure) == ("right", True, "deterministic=on")


def test_a_fault_of_the_cpu_is_not_the_devices(monkeypatch):
    is_on_the_cpu = lambda x: torch.backends.mkldnn.enabled and x.dtype == torch.float32  # noqa: E731
    with planted("tanh", scaled(1.001), active=is_on_the_cpu):
        result = checked(monkeypatch, FAULTY, "tanh")
    assert result.exit_status == 0 and "The CPU is the side that is off in tanh" in result.notes[0]


def test_every_report_and_a_reproducer_come_from_the_file(monkeypatch, here, capsys):
    only(monkeypatch, "tanh", "relu", "mm")
    with planted("tanh", scaled(1.001)):
        assert cli.run(["check", "--device", f"{FAULTY}+tf32=emulate", "-o", "r.h5"]) == 1
    screen = capsys.readouterr().out.splitlines()
    assert screen[0].startswith("WRONG") and len(screen) <= 23 and max(map(len, screen)) <= 80
    assert [line.split() for line in screen if line.split()[0] in ("tanh", "mm")] == [
        ["tanh", "WRONG", "right", "right"],
        ["mm", "TF32", "right", "right"],
    ]
    assert (
        cli.run(["report", "r.h5", "--all", "--markdown", "r.md", "--html", "r.html", "--json", "r.json"])
        == 1
    )
    assert "relu" in capsys.readouterr().out and "| tanh | WRONG |" in (here / "r.md").read_text("utf-8")
    assert "WRONG" in (here / "r.html").read_text("utf-8")
    assert json.loads((here / "r.json").read_text())["findings"][0]["layer"] == "tanh in float32 (plain)"
    with divergence.open_trace("r.h5") as trace:
        assert trace.get(trace.result().findings[0].op.operands[0]).shape == (9, 37)


@pytest.mark.parametrize(
    ("side", "words"), [("cpu+isa=default", "Drop the setting"), ("nothing", "cannot be used")]
)
def test_a_side_that_cannot_be_checked_is_refused(here, capsys, side, words):
    assert cli.run(["check", "--device", side]) == 2 and words in capsys.readouterr().err
    assert not list(here.iterdir())
