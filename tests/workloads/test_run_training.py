"""Two training scripts: accumulation, schedules, loss scaling, clipping and resuming."""

import functools
import gc
import shlex
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence


class Training:
    def __init__(self, accumulate=2, clip=0.1, scale=None, decay=0.5, kind=torch.optim.AdamW):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(48, 4))
        self.rows, self.labels = torch.randn(64, 8, 3, 8), torch.randint(0, 4, (64, 8))
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: decay**step)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
        self.accumulate, self.clip = accumulate, clip

    def step(self, step):
        for index in range(step * self.accumulate, (step + 1) * self.accumulate):
            loss = F.cross_entropy(self.model(self.rows[index]), self.labels[index])
            self.scaler.scale(loss / self.accumulate).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()

    def record(self, path, run=range(4), onednn=True, **options):
        with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None), divergence.record(path, **options):
            for step in run:
                self.step(step)
        return path


def places(result):
    return [(f.step, f.phase, f.cause) for f in result.findings]


@pytest.mark.parametrize("options", [{}, {"scale": 2.0**10}, {"scale": 2.0**127}, {"accumulate": 1}])
def test_a_healthy_training_is_quiet_and_counted_in_optimizer_steps(tmp_path, options):
    a = Training(**options).record(tmp_path / "a.h5")
    result = divergence.diff(a, Training(**options).record(tmp_path / "b.h5", onednn=False))
    assert (result.findings, result.exit_status, result.curves.steps) == ([], 0, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("changed", "step", "words"),
    [
        ({"clip": 0.2}, 0, "clipping threshold"),
        ({"decay": 1.0}, 1, "lr is 0.005 on side 0 and 0.01 on side 1"),
    ],
)
def test_another_setting_of_the_loop_is_named(tmp_path, changed, step, words):
    result = divergence.diff(
        Training().record(tmp_path / "a.h5"), Training(**changed).record(tmp_path / "b.h5")
    )
    assert places(result) == [(step, "optimizer", "code")]
    assert words in result.findings[0].detail and result.findings[0].confirmed


def test_a_loss_scale_that_is_undone_is_no_finding(tmp_path):
    a, b = Training().record(tmp_path / "a.h5"), Training(scale=2.0**10).record(tmp_path / "b.h5")
    assert divergence.diff(a, b).exit_status == 0


def test_a_threshold_that_no_gradient_reaches_is_no_finding(tmp_path):
    a, b = (Training(clip=clip).record(tmp_path / f"{clip}.h5") for clip in (100, 200))
    assert divergence.diff(a, b).verdict == "identical"


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("loses_schedule", [False, True])
def test_a_resumed_run_lines_up_with_the_straight_one(tmp_path, kind, loses_schedule):
    straight = Training(kind=kind).record(tmp_path / "a.h5", range(6), steps=6)
    resumed = Training(kind=kind)
    for step in range(2):
        resumed.step(step)
    if loses_schedule:
        resumed.schedule = torch.optim.lr_scheduler.LambdaLR(resumed.optimizer, lambda step: 0.5**step)
    result = divergence.diff(straight, resumed.record(tmp_path / "b.h5", range(2, 6)))
    assert places(result) == [(2, "optimizer", "code")] * loses_schedule
    assert result.exit_status == int(loses_schedule)


def test_validation_before_the_optimizer_exists_does_not_count_as_steps(tmp_path):
    with divergence.record(tmp_path / "a.h5"):
        model, x = nn.Linear(4, 4), torch.randn(8, 4)
        with torch.no_grad():
            for _ in range(3):
                model(x)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
    with divergence.open_trace(tmp_path / "a.h5") as trace:
        assert [(key.step, key.part) for key in trace.keys] == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0)]
    assert not [
        item for item in divergence.diff(*[tmp_path / "a.h5"] * 2).unchecked if "backward" in item.what
    ]


def test_recording_lets_go_of_each_steps_tensors(tmp_path):
    training, outputs = Training(), []
    training.model[0].register_forward_hook(lambda layer, given, output: outputs.append(weakref.ref(output)))
    with divergence.record(tmp_path / "a.h5", steps=12):
        for step in range(12):
            training.step(step)
        gc.collect()
        assert len(outputs) == 24 and not any(output() is not None for output in outputs[:-2])


LATE_FAULT = """
import sys, torch
from torch import nn

class Late(nn.Module):
    def forward(self, x):
        return x * (1.1 if sys.argv[1] == "wrong" and step >= 2 else 1.0)

torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(8, 8), Late(), nn.Linear(8, 8)), torch.randn(16, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    for _ in range(2):
        model(x).square().mean().backward()
    optimizer.step()
"""


def test_following_the_suggested_command_gets_the_user_further(here, shell, verdict):
    (here / "train.py").write_text(LATE_FAULT)
    for name in ("right", "wrong"):
        shell("run", "-o", f"{name}.h5", "train.py", name)
    words = shlex.split(divergence.diff("right.h5", "wrong.h5").next_command)
    assert words[:4] == ["divergence", "run", "--full-step", "2"]
    for name in ("right", "wrong"):
        shell(*words[1:4], "-o", f"{name}.h5", "train.py", name)
    result = divergence.diff("right.h5", "wrong.h5")
    assert [(f.layer, f.step, f.cause) for f in result.findings] == [("1", 2, "code")]
    assert "--full-step" not in (result.next_command or "")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_a_run_that_resumes_past_the_others_trace_says_what_to_record(tmp_path, kind):
    resumed = Training(kind=kind)
    for step in range(8):
        resumed.step(step)
    later = resumed.record(tmp_path / "b.h5", range(8, 12))
    result = divergence.diff(Training(kind=kind).record(tmp_path / "a.h5", range(12)), later)
    assert (result.findings, result.exit_status) == ([], 2) and "with --step" in result.unchecked[0].reason
    assert (
        divergence.diff(Training(kind=kind).record(tmp_path / "c.h5", range(12), step=8), later).exit_status
        == 0
    )
