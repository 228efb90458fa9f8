"""However a command ends, its exit status is true, its answer is whole, and it leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from divergence import cli, errors

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
DIVERGENCE = [sys.executable, "-m", "divergence"]
MODELS = """
import atexit, ctypes, os, pathlib, torch
from torch import nn

C = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None)  # its calls hold the interpreter's lock

class Does(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action()
        return x

def doing(action):
    return lambda: (nn.Sequential(nn.Linear(4, 4), Does(action)), torch.ones(2, 4))

def be_busy():
    pathlib.Path("running").touch()
    (C._sleep(600_000) if os.name == "nt" else C.sleep(600))

def be_loud():
    os.write(1, b"at once\\n")
    C.puts(b"held back")
    atexit.register(print, "at exit")

def be_forked():
    if os.fork() == 0:
        os.read(os.open("release", os.O_RDONLY), 1)
        os._exit(0)

plain, busy, loud = doing(lambda: print("hello")), doing(be_busy), doing(be_loud)
aborts, exits = doing(os.abort), doing(lambda: os._exit(1))
aborts_at_exit = doing(lambda: atexit.register(os.abort))

def forks():
    be_forked()
    return exits()

if __name__ == "__main__":
    model, x = busy()
    model(x)
"""
API = "import divergence; divergence.compare('models.py:busy', devices='cpu+hashseed=1,cpu')"
BUSY = {
    "side": [*DIVERGENCE, "compare", "models.py:busy", "--devices", "cpu+hashseed=1,cpu", "-o", "out/a.h5"],
    "model": [*DIVERGENCE, "record", "models.py:busy", "-o", "out/a.h5"],
    "script": [*DIVERGENCE, "run", "-o", "out/a.h5", "models.py"],
    "api": [sys.executable, "-c", API],
}


@pytest.fixture
def left(here, monkeypatch):
    """Gives what is in the folder that takes both the output and the temporary files."""
    (here / "models.py").write_text(MODELS)
    (here / "out").mkdir()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(here / "cache"))
    monkeypatch.setenv("TMPDIR", str(here / "out"))
    return lambda: sorted(path.name for path in (here / "out").iterdir())


def compare(name, *words):
    return ["compare", f"models.py:{name}", "--devices", "cpu,cpu", "-o", "out/a.h5", *words]


@pytest.mark.parametrize(
    ("what", "how"),
    [
        *((what, "kill") for what in BUSY),
        *(pytest.param(what, "terminate", marks=posix) for what in ("side", "api")),
        pytest.param("side", "kill the group", marks=posix),
    ],
)
def test_a_killed_command_leaves_no_process_and_no_file(left, what, how):
    with subprocess.Popen(BUSY[what], stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not Path("running").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        assert left()
        os.killpg(process.pid, signal.SIGKILL) if how == "kill the group" else getattr(process, how)()
        said = process.communicate(timeout=120)[1]  # ends only once every process that shares it has gone
    assert left() == [] and "Traceback" not in said


@pytest.mark.parametrize("name", ["aborts", "exits"])
def test_a_native_crash_is_exit_2_and_leaves_no_file(left, shell, name):
    done = shell(*compare(name))
    assert (done.returncode, left()) == (2, []) and "error: The process that ran the model" in done.stderr


def test_a_crash_after_the_answer_does_not_change_it(left, shell):
    assert (shell(*compare("aborts_at_exit")).returncode, left()) == (0, ["a.h5"])


@posix
def test_a_process_that_the_model_forked_holds_nothing_up(left):
    os.mkfifo("release")
    try:
        assert (subprocess.call([*DIVERGENCE, *compare("forks")], timeout=120), left()) == (2, [])
    finally:
        Path("release").write_bytes(b"x")


def test_a_models_native_output_stays_out_of_the_report(left, shell):
    done = shell(*compare("loud", "--json", "-"))
    assert json.loads(done.stdout)["verdict"] == "identical"
    assert all(words in done.stderr for words in ("at once", "held back", "at exit"))


@linux
@pytest.mark.parametrize(
    ("streams", "status", "message"),
    [
        (">/dev/full 2>&1", 2, ""),
        (">/dev/full", 2, "write standard output"),
        ("2>/dev/full", 0, ""),
        (">&- 2>&-", 0, ""),
    ],
)
def test_full_and_closed_streams(left, shell, streams, status, message):
    redirected = ("sh", "-c", f'exec "$@" {streams}', "sh", sys.executable)
    for words in (compare("plain"), ["report", "out/a.h5", "--json", "-"]):
        done = shell(*words, python=redirected)
        assert done.returncode == status and message in done.stderr and "Traceback" not in done.stderr


def test_a_failure_that_is_no_exception_is_exit_2(monkeypatch, capsys):
    def panic():
        raise BaseException("a panic")

    monkeypatch.setattr("divergence.sides.opening.devices", panic)
    assert cli.run(["devices"]) == 2 and "a panic" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "nt", reason="elsewhere the shell does it")
def test_a_tilde_is_the_home_folder(left, here, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(here / "out"))
    assert cli.run(["compare", "models.py:plain", "--devices", "cpu,cpu", "-o", "~/\u6a21\u578b a.h5"]) == 0
    assert left() == ["\u6a21\u578b a.h5"] and cli.run(["report", "~\\\u6a21\u578b a.h5"]) == 0


def test_every_ending_has_words():
    assert errors.ending(-15) == "was killed by SIGTERM" and errors.ending(-40) == "was killed by signal 40"
    assert errors.ending(0xC0000005) == "crashed with status 0xC0000005"
