"""Real results, through the command line."""

import json
import os
import subprocess
import sys

import pytest

from divergence import cli

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 4)
    return torch.nn.Sequential(*layers), torch.randn(2, 3, 8, 8)
"""
REPORTS = ["--json", "r.json", "--markdown", "r.md", "--html", "r.html"]
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reported_net.py").write_text(MODEL)
    return f"{tmp_path / 'reported_net.py'}:build"


def test_a_stored_result_gives_the_same_reports_without_torch(model, tmp_path, capsys):
    stored = str(tmp_path / "result.h5")
    assert cli.run(["compare", model, "--devices", "cpu,cpu+tf32=emulate", "-o", stored, *REPORTS]) == 1
    screen = capsys.readouterr().out
    first = {name: (tmp_path / name).read_text("utf-8") for name in REPORTS[1::2]}
    assert screen.startswith("TF32 only (emulated)")
    assert json.loads(first["r.json"])["findings"][0]["layers"] == ["0", "3"]
    assert not any(tmp_path.name in text for text in [screen, *first.values()])

    for name in first:
        (tmp_path / name).unlink()
    script = f"{WITHOUT}from divergence import cli; sys.exit(cli.run(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "torch", "report", stored, *REPORTS]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stdout) == (1, screen)
    assert {name: (tmp_path / name).read_text("utf-8") for name in first} == first


def test_record_suggests_a_command_that_works(model, capsys):
    assert cli.run(["record", model, "-o", "cloud.h5"]) == 0
    command = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Next"))
    assert cli.run([model if word == "MODEL" else word for word in command.split()[2:]]) == 0
    assert capsys.readouterr().out.startswith("IDENTICAL")


def test_the_reports_import_nothing_heavy():
    script = f"{WITHOUT}from divergence.report import html, json_report, markdown, terminal"
    assert subprocess.run([sys.executable, "-c", script, "torch,h5py"]).returncode == 0
