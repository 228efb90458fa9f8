"""Each failure gives one message, exit 2, no traceback and no half-written result."""

import gzip
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
EARLIER = b"an earlier result"
MODELS = """
import os, pathlib, signal, time, torch
from torch import nn

class Does(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action(x)
        return x

def doing(action):
    return lambda: (nn.Sequential(nn.Linear(4, 4), Does(action)), torch.ones(2, 4))

def wait(_):
    pathlib.Path("running").write_text(str(os.getpid()))
    time.sleep(60)

def full_disk():
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return nn.Linear(300, 300), torch.randn(300, 300)

raises = doing(lambda x: {}["key"])
exits = doing(lambda x: exit(1))
greedy = doing(lambda x: torch.empty(1 << 60, dtype=torch.uint8))
lacks_op = doing(lambda x: torch.linalg.inv(x[:, :2].half()))
killed = doing(lambda x: os.kill(os.getpid(), signal.SIGKILL))
vanishes = doing(lambda x: os._exit(1))
waits = doing(wait)
"""


@pytest.fixture
def folder(here):
    """Holds an earlier result, which must be all that is there afterwards."""
    (here / "models.py").write_text(MODELS)
    (here / "out").mkdir()
    (here / "out/result.h5").write_bytes(EARLIER)
    yield here
    assert {path.name: path.read_bytes() for path in (here / "out").iterdir()} == {"result.h5": EARLIER}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (gzip.compress(b"model", mtime=0), "Unpack it"),
        (b"1,2,3\n", "no known format"),
    ],
)
def test_a_wrong_file(project, here, refused, content, words):
    (here / "wrong.pt").write_bytes(content)
    assert words in refused("wrong.pt") and words in refused("train.py:Net", "--input", "wrong.pt")


def test_an_onnx_file_under_another_name(project, here, refused):
    (here / "wrong.pt").write_bytes(b"\x08\x09\x12\x07pytorch")
    assert "onnx" in refused("wrong.pt").lower()  # damaged, or in need of the extra
    assert "is a model, not data" in refused("train.py:Net", "--input", "wrong.pt")


@pytest.mark.parametrize("kept", [0.05, 0.5, 0.98])
def test_a_truncated_file(project, here, refused, kept):
    state = project.model.state_dict()
    torch.save(state, "a.pt")
    torch.save(state, "b.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, "c.safetensors")
    np.save("d.npy", project.x.numpy())
    for name in ("a.pt", "b.pt", "c.safetensors", "d.npy"):
        data = (here / name).read_bytes()
        (here / name).write_bytes(data[: int(len(data) * kept)])
        assert "damaged" in refused(name, "--model", "train.py:Net")


def test_a_missing_file_a_folder_and_a_result(project, here, refused, verdict):
    assert f"There is no file models{os.sep}absent.pt" in refused("models/absent.pt")
    assert "no config.json" in refused(".")
    verdict("record", "train.py:Net", "-o", "trace.h5")
    assert "--against" in refused("trace.h5")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", ["Layer '1'", "KeyError"]),
        ("exits", ["exit(1)"]),
        ("greedy", ["Layer '1'", "smaller batch"]),
        ("lacks_op", ["Layer '1'", "lacks that op"]),
    ],
)
def test_a_model_that_fails(folder, refused, name, words):
    message = refused(f"models.py:{name}", "-o", "out/result.h5")
    assert all(word in message for word in words), message


def test_an_output_that_cannot_or_must_not_be_written(project, here, refused):
    torch.save(nn.Conv2d(3, 2, 1), "model.pt")
    links = ["link.h5"] if os.name == "posix" else []  # Windows lets few users make one
    for link in links:
        (here / link).symlink_to("model.pt")
    before = (here / "model.pt").read_bytes()
    for output in ("model.pt", "./x.pt", *links):
        assert "is also an input" in refused("model.pt", "--input", "x.pt", "-o", output)
    assert "is also an input" in refused("train.py:Net", "--html", "train.py")
    assert "does not exist" in refused("model.pt", "-o", "absent/result.h5")
    assert "not a regular file" in refused("model.pt", "-o", ".")
    assert "Could not write" in refused("model.pt", "-o", "n" * 300 + ".h5")
    assert (here / "model.pt").read_bytes() == before


def test_an_output_inside_a_model_folder_replaces_nothing(here, refused):
    (here / "saved").mkdir()
    (here / "saved/config.json").write_text("{}")
    assert "is also an input" in refused("saved", "--html", "saved/config.json")


@posix
@pytest.mark.parametrize(
    ("name", "devices", "words"),
    [
        ("killed", "cpu,cpu", "ran out of memory"),
        ("vanishes", "cpu+hashseed=1,cpu+hashseed=2", "side cpu+hashseed=1"),
        ("full_disk", "cpu,cpu", "Could not write out/result.h5"),
    ],
)
def test_a_process_that_dies_or_cannot_write(folder, shell, name, devices, words):
    done = shell("compare", f"models.py:{name}", "--devices", devices, "-o", "out/result.h5")
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and done.stderr.count("error: ") == 1 and not done.stdout


@posix
@pytest.mark.parametrize(("number", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_an_interruption_leaves_the_earlier_result(folder, number, status):
    words = ["compare", "models.py:waits", "--devices", "cpu,cpu", "-o", "out/result.h5"]
    with subprocess.Popen(
        [sys.executable, "-m", "divergence", *words], stderr=subprocess.PIPE, text=True,
        start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:  # fmt: skip
        while not (folder / "running").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert len(list((folder / "out").iterdir())) == 2  # the unfinished file
        (os.killpg if number == "SIGINT" else os.kill)(process.pid, getattr(signal, number))
        errors = process.communicate(timeout=30)[1]  # ends only when the model's process has gone too
    assert process.returncode == status and "Traceback" not in errors
