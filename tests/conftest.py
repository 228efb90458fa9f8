import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

# Test processes share the cores, and idle OpenMP threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["KERAS_BACKEND"] = os.environ.get("DIVERGENCE_TEST_BACKEND") or (
    "tensorflow" if find_spec("tensorflow") else "torch"
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest

from divergence import cli

ROOT = Path(__file__).resolve().parents[1]

# `make test` leaves out the tests whose ids start like this. They start processes, compile, or run for long.
SLOW = (
    "tests/workloads/builds/test_compiled.py",
    "tests/cli/test_processes.py",
    "tests/devices/test_simulated_mps.py",
    "tests/devices/test_vulkan.py",
    "tests/diagnosis/test_random_models.py",
    "tests/workloads/language/test_generat",
    "tests/report/test_first_screens.py",
    "tests/report/test_report_browser.py",
    "tests/repro/",
    "tests/sides/frameworks/test_keras_2.py",
    "tests/sides/frameworks/test_keras_backends.py",
    "tests/sides/frameworks/test_keras_scripts.py",
    "tests/sides/frameworks/test_pytensor.py",
    "tests/sides/torch/loaders/test_compiled_models.py",
    "tests/sides/torch/loaders/test_huggingface_models.py::test_a_missing_weight",
    "tests/test_advice.py::test_following",
    "tests/test_advice.py::test_the_suggested",
    "tests/test_advice.py::test_an_overlap",
    "tests/test_docs.py::test_the_story",
    "tests/test_results_decide.py",
    "tests/workloads/test_large.py",
    "tests/workloads/test_run",
    "tests/workloads/test_sharded.py",
)

if find_spec("hypothesis"):  # the GPU tests do without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
    settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW):
        item.add_marker(pytest.mark.slow)


def needs(*packages):
    """Skip without an optional framework, and without importing one. CI must have them all."""
    if missing := [package for package in packages if not find_spec(package)]:
        assert not os.environ.get("DIVERGENCE_TEST_ALL"), f"{missing[0]} is not installed"
        pytest.skip(f"needs {missing[0]}", allow_module_level=True)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, from which child processes can import the test models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])))
    return tmp_path


@pytest.fixture
def verdict(here):
    """Runs a command in this process; gives its exit status and JSON report."""

    def run(*words):
        report = here / "report.json"
        report.unlink(missing_ok=True)
        status = cli.run([*map(str, words), "--json", str(report)])
        return status, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.fixture
def shell(here):
    """Runs the real command in a process of its own."""

    def run(*words, python=(sys.executable,), **variables):
        command = [*python, "-m", "divergence", *map(str, words)]
        return subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, **variables}, timeout=300
        )

    return run


@pytest.fixture
def refused(verdict, capsys):
    """Runs a comparison that must fail cleanly, and gives its message."""

    def run(*words, devices="cpu,cpu"):
        capsys.readouterr()
        status, report = verdict("compare", *words, "--devices", devices)
        text = capsys.readouterr().err
        assert (status, report) == (2, None)
        assert "Traceback" not in text and text.count("error: ") == 1, text
        return text.partition("error: ")[2]

    return run
