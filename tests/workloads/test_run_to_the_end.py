"""What a script does after the steps that are recorded by layer. Side 1 has other kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from tests.conftest import needs


@pytest.fixture
def diffed(tmp_path):
    def run(script, is_faulty):
        for name, is_second in (("a.h5", False), ("b.h5", True)):
            torch.manual_seed(0)
            kernels = torch.backends.mkldnn.flags(enabled=not is_second, allow_tf32=None)
            with kernels, divergence.record(tmp_path / name, steps=2, light=True):
                script(is_second and is_faulty)
        return divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5")

    return run


def network():
    return nn.Sequential(nn.Conv1d(3, 8, 3, padding=1), nn.GELU(), nn.Conv1d(8, 3, 3, padding=1))


def trained(model, steps=8, before_step=lambda step: True):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        x = torch.randn(16, 3, 16)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.roll(1, 2)).backward()
        if before_step(step):
            optimizer.step()
    return model


def loads_a_checkpoint(is_faulty):
    model = network()
    untrained = copy.deepcopy(model.state_dict())
    best = copy.deepcopy(trained(model).state_dict())
    model.load_state_dict(untrained if is_faulty else best)
    model(torch.randn(16, 3, 16))


def skips_a_step(is_faulty):
    trained(network(), before_step=lambda step: not (is_faulty and step == 5))


def spoils_a_gradient(is_faulty):
    def spoil(step):
        model[0].weight.grad[0, 0, 0] *= torch.nan if is_faulty and step == 5 else 1
        return True

    trained(model := network(), before_step=spoil)


def takes_saliency_maps(is_faulty, returned=False):
    model = network().requires_grad_(False)
    for call in range(8):
        x = torch.randn(16, 3, 16, requires_grad=True)
        outputs = model(x)
        outputs.register_hook(lambda gradient, call=call: -gradient if is_faulty and call == 5 else gradient)
        torch.autograd.grad(outputs.square().sum(), x) if returned else outputs.square().sum().backward()


def asks_autograd_for_them(is_faulty):
    takes_saliency_maps(is_faulty, returned=True)


def feeds_its_outputs_back(is_faulty):
    model = trained(network())
    with torch.no_grad():
        for _ in range(5):
            x = model(torch.randn(16, 3, 16))
        for _ in range(5):
            x = model(x.flip(0) if is_faulty else x)


def generates(is_faulty):
    needs("transformers")
    from tests.support import language

    model, batch = language.llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    model.generate(**batch, max_new_tokens=12, repetition_penalty=0.2 if is_faulty else 1.0)


@pytest.mark.parametrize(
    ("script", "findings", "unchecked"),
    [
        (loads_a_checkpoint, [("script_weights", 8)], None),
        (skips_a_step, [("script_step", 5)], None),
        (spoils_a_gradient, [], "the gradients at step 5"),
        (takes_saliency_maps, [], "the inputs' gradients at step 5"),
        (asks_autograd_for_them, [], "the returned gradients at step 5"),
        (feeds_its_outputs_back, [("inputs", 8)], None),
        (generates, [("generation_options", 4)], None),
    ],
)
def test_a_late_fault_is_found_and_its_healthy_twin_is_quiet(diffed, script, findings, unchecked):
    assert diffed(script, is_faulty=False).exit_status == 0
    result = diffed(script, is_faulty=True)
    assert [(found.reason, found.step) for found in result.findings] == findings
    assert unchecked is None or unchecked in [item.what for item in result.unchecked if item.essential]


def test_labels_that_each_side_takes_from_its_own_outputs_are_no_other_data(diffed):
    def script(_):
        model = nn.Sequential(network(), nn.Flatten(), nn.Linear(48, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(12):
            with torch.autocast("cpu", torch.bfloat16):
                scores = model(torch.randn(256, 3, 16)).float()
            optimizer.zero_grad()
            F.cross_entropy(scores, scores.argmax(1) if step > 2 else torch.arange(256) % 10).backward()
            optimizer.step()

    assert diffed(script, is_faulty=False).exit_status == 0
