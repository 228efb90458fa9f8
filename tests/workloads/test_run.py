"""`divergence run` and the `record` block: code that drives the model by itself."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import divergence
from divergence.sides.torch.trees import split
from tests.support import zoo
from tests.support.cases import CASES, answers
from tests.support.faults import planted

SCRIPT = """
import hashlib, os, sys
assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch
from tests.support import zoo

model, ids = zoo.bilstm()
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    out = model(ids)
    if "raise" in sys.argv:
        raise ValueError("the script's own bug")
    if "die" in sys.argv or ("die after a step" in sys.argv and step):
        os.kill(os.getpid(), 9)
    out.square().mean().backward()
    optimizer.step()
state = [*model.parameters(), torch.rand(3)]
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in state)).hexdigest()
print(__name__, sys.argv[1:], digest)
sys.exit(7)
"""


@pytest.fixture
def script(here):
    (here / "train.py").write_text(SCRIPT)


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_behaves_bit_for_bit_as_it_would_alone(script, shell, target):
    alone = subprocess.run([sys.executable, *target, "-o", "secret"], capture_output=True, text=True)
    watched = shell("run", "-o", "a.h5", "--steps", "3", *target, "-o", "secret")
    assert (watched.returncode, watched.stdout) == (7, alone.stdout) and alone.stdout
    with divergence.open_trace("a.h5") as trace:
        assert [key.step for key in trace.keys] == [0, 1, 2]
        assert trace.recording(trace.keys[2]).optimizer["type"] == "Adam"
        assert all(call.checked for call in trace.recording(trace.keys[0]).calls)
        assert "secret" not in trace.header.command_line


@pytest.mark.parametrize(("how", "status"), [("raise", 1), ("die", 9 if os.name == "nt" else 137)])
def test_a_crash_leaves_what_was_recorded(script, shell, how, status):
    done = shell("run", "-o", "a.h5", "train.py", how)
    assert done.returncode == status and ("own bug" in done.stderr) == (how == "raise")
    with divergence.open_trace("a.h5") as trace:
        assert trace.tensor("head").shape == (8, 4)


def test_a_script_that_was_killed_never_agrees_with_one_that_finished(script, shell):
    shell("run", "-o", "a.h5", "train.py")
    shell("run", "-o", "b.h5", "train.py", "die after a step")
    result = divergence.diff("a.h5", "b.h5")
    assert result.exit_status == 2
    assert "its process died" in [item.reason for item in result.unchecked if item.essential]


def test_options_pick_the_module_and_the_step(script, shell):
    shell("run", "-o", "a.h5", "--module", "lstm", "--step", "2", "train.py")
    with divergence.open_trace("a.h5") as trace:
        assert (trace.header.model, [key.step for key in trace.keys]) == ("LSTM", [2])


def test_a_script_without_a_model_is_an_error(here, shell):
    (here / "plain.py").write_text("print('hello')")
    done = shell("run", "-o", "a.h5", "plain.py")
    assert (done.returncode, done.stdout) == (2, "hello\n") and "Nothing was recorded" in done.stderr
    assert [path.name for path in here.iterdir()] == ["plain.py"]


DISTRIBUTED = """
import os, torch, torch.distributed as dist
from tests.support import zoo

dist.init_process_group("gloo")
model, x = zoo.cnn()
model = torch.nn.parallel.DistributedDataParallel(model)
scale = 255 if os.environ["RANK"] == os.environ["SPOILED_RANK"] else 1
model((x + dist.get_rank()) * scale).sum().backward()
dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_each_rank_writes_a_trace_and_diff_compares_them_rank_by_rank(here, shell):
    (here / "ddp.py").write_text(DISTRIBUTED)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    torchrun += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    for name, spoiled in (("a.h5", "none"), ("b.h5", "1")):
        done = shell(
            "run", "-o", name, "ddp.py", python=torchrun, SPOILED_RANK=spoiled, GLOO_SOCKET_IFNAME="lo"
        )
        assert done.returncode == 0, done.stderr
    assert [(f.rank, f.cause) for f in divergence.diff("a.h5", "b.h5").findings] == [(1, "inputs")]
    (here / "b.rank1.h5").unlink()
    assert divergence.diff("a.h5", "b.h5").exit_status == 2


def train(path, *, steps=4, lr=0.1, labels=0.0, slip=None, mode=False, seed=0, closure=False, **options):
    model, ids = zoo.bilstm()
    optimizer = torch.optim.SGD(model.train(mode).parameters(), lr=lr, momentum=0.9)
    torch.manual_seed(seed)
    with divergence.record(path, steps=steps, **options):
        for step in range(steps):

            def loss(batch=ids.roll(1, 0) if step == slip else ids):  # noqa: B008
                optimizer.zero_grad()
                F.binary_cross_entropy(model(batch), torch.full((8, 4), labels)).backward()

            optimizer.step(loss) if closure else (loss(), optimizer.step())
    return path


@pytest.mark.parametrize(
    ("laptop", "expected"),
    [
        ({}, []),
        ({"closure": True}, []),
        ({"slip": 2}, [("", 2, "setup", "inputs")]),
        ({"lr": 0.2}, [("", 0, "optimizer", "code")]),
        ({"labels": 1.0}, [("", 0, "setup", "inputs")]),
        ({"mode": True}, [("drop", 0, "setup", "mode")]),
    ],
)
def test_two_training_loops_are_compared_step_by_step(tmp_path, laptop, expected):
    result = divergence.diff(train(tmp_path / "a.h5"), train(tmp_path / "b.h5", **laptop))
    assert [(f.layer, f.step, f.phase, f.cause) for f in result.findings] == expected
    assert (result.curves.weight_gap[-1] > 0) == bool(expected)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("mistake", [None, "no step", "no zero_grad", "penalty", "second optimizer"])
def test_a_loop_that_differs_outside_the_model_is_not_rounding(tmp_path, kind, mistake):
    for name, wrong in (("a.h5", None), ("b.h5", mistake)):
        model, x = zoo.cnn()
        body = kind([p for n, p in model.named_parameters() if "head" not in n], lr=0.01)
        head = kind(model.head.parameters(), lr=0.05 if wrong == "second optimizer" else 0.01)
        with (
            torch.backends.mkldnn.flags(enabled=name == "a.h5", allow_tf32=None),
            divergence.record(tmp_path / name, steps=5),
        ):
            for step in range(5):
                if wrong != "no zero_grad":
                    model.zero_grad()
                penalty = model.head.weight.square().sum() if wrong == "penalty" else 0
                (F.cross_entropy(model(x), torch.arange(4) + step) + penalty).backward()
                if wrong != "no step":
                    body.step()
                head.step()
    result = divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5")
    assert ([finding.cause for finding in result.findings], result.exit_status) == (
        (["code"], 1) if mistake else ([], 0)
    )


def test_a_backward_pass_after_several_calls_is_recorded_or_missed_aloud(tmp_path):
    model, x = zoo.cnn()
    with divergence.record(tmp_path / "both.h5"):
        (model(x) - model(x + 1)).sum().backward()
    with divergence.record(tmp_path / "late.h5", steps=1):
        with torch.inference_mode():
            model(x)
        model(x).sum().backward()
    assert divergence.diff(tmp_path / "both.h5", tmp_path / "both.h5").unchecked == []
    (missed,) = (
        item
        for item in divergence.diff(tmp_path / "late.h5", tmp_path / "late.h5").unchecked
        if item.essential
    )
    assert "--step 1" in missed.reason


def test_threads_and_exit_handlers_outlive_the_main_code(here, shell):
    (here / "late.py").write_text(
        "import atexit, pickle, threading, time, torch\n"
        "class Own: pass\n"
        "atexit.register(lambda: print(len(pickle.dumps(Own())) > 0))\n"
        "threading.Thread(target=lambda: (time.sleep(0.3), torch.nn.Linear(2, 2)(torch.ones(2)))).start()\n"
    )
    done = shell("run", "-o", "a.h5", "late.py")
    assert (done.returncode, done.stdout) == (0, "True\n")


def test_text_in_attributes_and_arguments_stays_out_of_the_trace(tmp_path):
    model = zoo.Net(lambda self, x, file: self.a(x), a=torch.nn.Linear(2, 2))
    model.token = "hf_secret"
    with divergence.record(tmp_path / "a.h5"):
        model(torch.ones(2), file="/home/alice/a.png")
    with divergence.open_trace(tmp_path / "a.h5") as trace:
        stored = repr(trace.recording(trace.keys[0]))
    assert "token" in stored and "hf_secret" not in stored and "alice" not in stored


def test_other_seeds_are_random_not_a_fault(tmp_path):
    result = divergence.diff(train(tmp_path / "a.h5", mode=True), train(tmp_path / "b.h5", mode=True, seed=1))
    assert answers(result) == [("drop", "forward", "random", None)]


def test_drift_between_scripts_is_rounding(tmp_path):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        train(tmp_path / "b.h5", steps=8)
    assert divergence.diff(train(tmp_path / "a.h5", steps=8), tmp_path / "b.h5").verdict == "rounding"


def test_diff_names_the_command_for_a_step_that_was_kept_light(tmp_path):
    calls = []

    def late(run, *args):
        calls.append(None)
        return run(*args) * (1.01 if len(calls) > 2 else 1)

    with planted("index_select", late, active=lambda x: x.shape == (100, 32) and x.dtype == torch.float32):
        train(tmp_path / "b.h5")
    result = divergence.diff(train(tmp_path / "a.h5"), tmp_path / "b.h5")
    assert [(f.layer, f.step, f.confirmed) for f in result.findings] == [("embed", 2, False)]
    assert "--full-step 2" in result.next_command


def test_a_block_is_checked_against_float64_and_can_guide(tmp_path):
    model, x = zoo.cnn()
    before = torch.nn.Module.__call__, torch.autograd.backward
    with (
        CASES["weight gradient"].fault(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        divergence.record(tmp_path / "a.h5", model) as recorded,
    ):
        model(x).square().sum().backward()
    assert answers(recorded.result) == CASES["weight gradient"].answer
    assert (
        answers(divergence.compare(zoo.cnn()[0], against=tmp_path / "a.h5"))
        == CASES["weight gradient"].answer
    )
    assert (torch.nn.Module.__call__, torch.autograd.backward) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", zoo.MODELS)
def test_recording_changes_no_bit_of_any_model(tmp_path, name):
    def step(model, batch):
        args, kwargs = (
            ((), batch) if isinstance(batch, dict) else (batch if isinstance(batch, tuple) else (batch,), {})
        )
        outputs = [t for _, t in split(model(*args, **kwargs))[1]]
        if losses := [t.float().square().sum() for t in outputs if t.requires_grad]:
            sum(losses).backward()
        gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
        return [t.detach().numpy().tobytes() for t in [*outputs, *gradients]]

    alone, watched = step(*zoo.MODELS[name]()), zoo.MODELS[name]()
    with divergence.record(tmp_path / "a.h5") as recorded:
        assert step(*watched) == alone
    assert recorded.result.findings == []


DEEP = """
import torch
class Deep(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(100_000):
            x = x * 1.0
        return x
Deep(4, 4)(torch.ones(2, 4)).sum().backward()
print("it lives")
import os; os._exit(0)  # the float64 check of so many ops would take long
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a running process cannot enlarge its stack")
def test_a_very_deep_graph_does_not_overflow_the_scripts_stack(here, shell):
    (here / "deep.py").write_text(DEEP)
    assert "it lives" in shell("run", "-o", "a.h5", "deep.py", PYTHONUNBUFFERED="1").stdout
