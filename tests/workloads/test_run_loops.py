"""What two scripts do around their models: losses, averages, second optimizers and unusual steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence


def mlp(outputs=4):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, outputs))


def batch():
    return torch.randn(12, 8), torch.randint(0, 4, (12,))


def train(model, optimizer, steps, after=lambda: None):
    for _ in range(steps):
        x, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        after()


def gan(changed):
    generator, critic, real = mlp(8), mlp(1), torch.ones(12, 1)
    for_generator = torch.optim.Adam(generator.parameters(), 0.02 if changed else 0.01)
    for_critic, loss = torch.optim.Adam(critic.parameters()), nn.BCEWithLogitsLoss()
    for _ in range(4):
        fake = generator(torch.randn(12, 8))
        for_critic.zero_grad()
        (loss(critic(batch()[0]), real) + loss(critic(fake.detach()), 1 - real)).backward()
        for_critic.step()
        for_generator.zero_grad()
        loss(critic(fake), real).backward()
        for_generator.step()


def teacher(changed):
    model = mlp()
    average = copy.deepcopy(model).requires_grad_(False)

    def follow():
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.lerp_(fast.detach(), 0.5 if changed else 0.1)
        average(batch()[0])

    train(model, torch.optim.Adam(model.parameters(), 0.01), 3, follow)


def own_forward(changed):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            return self.body(x) * (1.05 if changed else 1.0)

    Scaled().forward(batch()[0])


def second_loss(changed):
    x, labels = batch()
    with torch.no_grad():
        scores = mlp()(x)
        F.cross_entropy(scores, labels)
        F.cross_entropy(scores, labels, reduction="none", label_smoothing=0.3 * changed)


def gradient_penalty(changed):
    x = batch()[0].requires_grad_()
    scores = mlp(1)(x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    (scores.mean() + (10 if changed else 1) * slope.square().mean()).backward()


def evaluation_after_training(changed):
    model, (x, labels) = mlp(), batch()
    train(model, torch.optim.SGD(model.parameters(), 0.1), 8)
    with torch.no_grad():
        F.cross_entropy(model(x), (labels + changed) % 4)


def steps_by_hand(changed):
    model = mlp()
    for _ in range(3):
        x, labels = batch()
        model.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        for parameter in model.parameters():
            parameter.data -= (0.2 if changed else 0.1) * parameter.grad


@pytest.mark.parametrize(
    ("script", "cause", "words"),
    [
        (gan, "code", "lr is 0.01 on side 0 and 0.02"),
        (teacher, "weights", "running average"),
        (own_forward, "code", "the result of forward"),
        (second_loss, "code", "label_smoothing is 0.0 on side 0 and 0.3"),
        (gradient_penalty, "code", "a later backward pass"),
        (evaluation_after_training, "inputs", "numbered differently"),
        (steps_by_hand, "code", "50% apart"),
    ],
)
def test_a_change_outside_the_layers_is_found_and_other_kernels_are_not(tmp_path, script, cause, words):
    def record(name, changed=False, onednn=True):
        torch.manual_seed(0)
        with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None), divergence.record(tmp_path / name):
            script(changed)
        return tmp_path / name

    first = record("a.h5")
    assert divergence.diff(first, record("b.h5", onednn=False)).verdict == "rounding"
    result = divergence.diff(first, record("c.h5", changed=True))
    assert [finding.cause for finding in result.findings] == [cause]
    assert words in result.findings[0].detail and result.next_command is None


class ScaledStep(torch.optim.SGD):
    def step(self, closure, scale):
        closure()
        self.move(scale)

    def move(self, scale):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= scale * parameter.grad


class StepOnLoss(ScaledStep):
    def step(self, loss):
        loss.backward()
        self.move(0.1)


def with_closure_and_argument(model, x):
    ScaledStep(model.parameters()).step(lambda: model(x).sum().backward(), 0.5)


def with_loss_as_argument(model, x):
    StepOnLoss(model.parameters()).step(model(x).sum())


def after_a_dry_run_on_meta(model, x):
    copy.deepcopy(model).to("meta")(x.to("meta"))
    model(x)


def under_torch_func(model, x):
    model(x)
    model[0].weight.data += torch.func.hessian(lambda row: model(row).sum())(x[0]).sum()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "script", [with_closure_and_argument, with_loss_as_argument, after_a_dry_run_on_meta, under_torch_func]
)
def test_an_unusual_script_gives_what_it_gives_alone(tmp_path, script):
    alone, x = mlp(), batch()[0]
    watched = copy.deepcopy(alone)
    script(alone, x)
    with divergence.record(tmp_path / "a.h5"):
        script(watched, x)
    assert all(map(torch.equal, alone.parameters(), watched.parameters()))
    status = 2 if script is under_torch_func else 0  # its second call cannot be read
    assert divergence.diff(tmp_path / "a.h5", tmp_path / "a.h5").exit_status == status
