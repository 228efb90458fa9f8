"""Which models, calls and state a script's trace holds, and that recording never breaks the script."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence.sides import sinks
from tests.support import zoo
from tests.support.faults import planted


def places(result):
    return [(finding.layer, finding.cause) for finding in result.findings]


def both(tmp_path, script, **options):
    """Records `script(False)` and `script(True)`, and gives the diff and what each returned."""
    returned = []
    for name, changed in (("a.h5", False), ("b.h5", True)):
        torch.manual_seed(0)
        with divergence.record(tmp_path / name, **options):
            returned.append(script(changed))
    return divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5"), returned


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(x)


def test_a_second_model_is_recorded(tmp_path):
    def script(changed):
        encoder, decoder = mlp(), Decoder()
        if changed:
            decoder.head.reset_parameters()
        decoder(encoder(torch.ones(8, 16)))

    result, _ = both(tmp_path, script)
    assert [(f.model, f.layer, f.cause) for f in result.findings] == [("Decoder", "head", "weights")]


@pytest.mark.parametrize("trains", [False, True])
def test_rounding_that_one_model_hands_to_the_next_is_not_other_inputs(tmp_path, trains):
    def script(changed):
        encoder = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        decoder, x = Decoder(), torch.randn(8, 3, 32, 32)
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()]) if trains else None
        with torch.backends.mkldnn.flags(enabled=changed, allow_tf32=None):
            for _ in range(3):
                loss = F.cross_entropy(decoder(encoder(x)), torch.arange(8) % 4)
                if trains:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()

    result, _ = both(tmp_path, script)
    assert (result.verdict, result.exit_status) == ("rounding", 0)


def test_a_warm_up_does_not_hide_the_calls_after_it(tmp_path):
    def script(changed):
        model, x = mlp(), torch.randn(8, 16)
        model(torch.zeros(8, 16))
        model(x * (255 if changed else 1))

    result, _ = both(tmp_path, script)
    assert [(f.step, f.cause) for f in result.findings] == [(1, "inputs")]


def test_calls_past_those_that_are_recorded_by_layer_are_followed(tmp_path):
    def script(changed):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        for call in range(40):
            model(torch.ones(2) + (changed and call == 37))

    result, _ = both(tmp_path, script)
    assert (result.followed.steps, result.followed.by_layer) == (40, 32)
    assert [(found.cause, found.step) for found in result.findings] == [("inputs", 37)]


def test_a_model_that_is_called_through_forward_keeps_its_names(tmp_path):
    def script(changed):
        model = Decoder()
        if changed:
            model.head.reset_parameters()
        model.forward(torch.ones(8, 16))

    assert places(both(tmp_path, script)[0]) == [("head", "weights")]


def test_targets_are_recorded_without_a_backward_pass(tmp_path):
    def script(changed):
        labels = torch.arange(8) % 4
        with torch.no_grad():
            nn.CrossEntropyLoss()(Decoder()(torch.randn(8, 16)), (labels + changed) % 4)

    (finding,) = both(tmp_path, script)[0].findings
    assert finding.cause == "inputs" and "numbered differently" in finding.detail


@pytest.mark.parametrize("hold", [tuple, list, collections.deque, lambda items: {"mean": items[0]}])
def test_tensors_in_containers_are_weights(tmp_path, hold):
    def forward(self, x):
        return self.a(x - (self.held["mean"] if isinstance(self.held, dict) else self.held[0]))

    def script(changed):
        model = zoo.Net(forward, a=nn.Linear(4, 4))
        model.held = hold([torch.full((4,), 1.0 + changed)])
        model(torch.randn(8, 4))

    assert places(both(tmp_path, script)[0]) == [("", "weights")]


def compiled_child(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


FORMS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled child": compiled_child,
    "compiled forward": compiled_forward,
    "compiled in place": compiled_in_place,
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.ones(1, 16)),
    "quantised": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    "torchao": with_torchao,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_a_built_model_runs_as_it_would_alone_and_its_weights_are_compared(tmp_path, form):
    def script(changed):
        model = mlp()
        if changed:
            model[2].reset_parameters()
        torch.manual_seed(1)
        built, x = FORMS[form](model), torch.randn(8, 16)
        with torch.no_grad():
            return built(x)

    result, returned = both(tmp_path, script)
    torch.manual_seed(0)
    assert torch.equal(returned[0], script(False))
    assert set(places(result)) == {("2", "weights")}
    assert divergence.diff(tmp_path / "a.h5", tmp_path / "a.h5").exit_status == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["compiled", "compiled child", "compiled forward", "scripted"])
def test_a_fault_inside_a_sealed_part_is_not_agreement(tmp_path, form):
    def script(changed):
        built, x = FORMS[form](mlp()), torch.randn(8, 16)
        with planted("addmm", lambda run, *args: run(*args) * 1.1, active=lambda _: changed), torch.no_grad():
            return built(x)

    result, returned = both(tmp_path, script)
    assert not torch.allclose(*returned) and result.exit_status == 2
    assert any(item.essential and "uncompiled" in item.reason for item in result.unchecked)
    assert "--full-step" not in result.next_command


@pytest.mark.filterwarnings("ignore")
def test_torchscript_still_compiles_a_loss_function(tmp_path):
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4)

        def forward(self, x, labels):
            return F.cross_entropy(self.head(x), labels)

    def script(changed):
        torch.jit.script(WithLoss())(torch.randn(4, 4), torch.arange(4).roll(int(changed))).backward()

    assert places(both(tmp_path, script)[0]) == [("", "inputs")]


def test_when_recording_fails_the_script_goes_on_and_the_trace_says_so(tmp_path, monkeypatch):
    def fail_late(self, *args, **kwargs):
        calls.append(None)
        if len(calls) > 2:
            raise RuntimeError("no room")
        return real(self, *args, **kwargs)

    calls, real = [], sinks.Recorder.take
    monkeypatch.setattr(sinks.Recorder, "take", fail_late)
    model, x = mlp(), torch.randn(8, 16)
    with divergence.record(tmp_path / "a.h5"):
        watched = model(x)
        watched.sum().backward()
    assert torch.equal(watched, model(x)) and model[0].weight.grad is not None
    result = divergence.diff(tmp_path / "a.h5", tmp_path / "a.h5")
    assert result.exit_status == 2 and any("no room" in item.reason for item in result.unchecked)
