"""`divergence run` on scripts that train with Hugging Face's Trainer and with Lightning."""

import subprocess
import sys
from pathlib import Path

import pytest

import divergence

SCRIPTS = Path(__file__).parent / "scripts"
NEEDS = {"with_trainer.py": "accelerate", "with_lightning.py": "lightning"}


def run(folder, script, mistake):
    trace = folder / f"{mistake}.h5"
    command = [sys.executable, "-m", "divergence", "run", "-o", trace, SCRIPTS / script, mistake]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return trace


@pytest.mark.parametrize("script", NEEDS)
def test_each_mistake_gets_its_cause_and_no_mistake_is_quiet(tmp_path, script):
    pytest.importorskip(NEEDS[script])
    first = run(tmp_path, script, "none")
    with divergence.open_trace(first) as trace:
        assert sorted({key.step for key in trace.keys}) == [0, 1, 2, 3]

    def against(mistake):
        return divergence.diff(first, run(tmp_path, script, mistake))

    quiet = against("other kernels")
    assert (quiet.findings, quiet.exit_status) == ([], 0)
    for mistake, layer, phase, cause, words in [
        ("learning rate", "", "optimizer", "code", "lr"),
        ("clipping", "", "optimizer", "code", "0.5"),
        ("labels", "", "setup", "inputs", "numbered"),
        ("head", "classifier", "setup", "weights", "unrelated"),
    ]:
        (finding,) = against(mistake).findings
        assert (finding.layer, finding.phase, finding.cause, finding.step) == (layer, phase, cause, 0)
        assert words in finding.detail


def test_accumulation_under_trainer_is_the_same_data(tmp_path):
    pytest.importorskip("accelerate")
    whole, parts, undivided = (
        run(tmp_path, "with_trainer.py", f"batches of {size}") for size in ("8", "2", "2 undivided")
    )
    assert divergence.diff(whole, parts).exit_status == 0
    (finding,) = divergence.diff(whole, undivided).findings
    assert "side 1's loss is 4 times too large" in finding.detail
