"""The manual's commands and code really run, and its pictures and lists match the code."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from divergence import cli, spec, terms
from divergence.sides.torch.environment import VARIABLES
from tests.conftest import ROOT, needs

DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)


def run_blocks(page, folder):
    """The page's commands, in a copy of the examples."""
    shutil.copytree(DOCS / "examples", folder, dirs_exist_ok=True)
    programs = 'python() { "$PYTHON" "$@"; }; divergence() { "$PYTHON" -m divergence "$@"; }\n'
    variables = {**os.environ, "PYTHON": sys.executable, "KERAS_BACKEND": "tensorflow"}
    return [
        subprocess.run(["bash", "-ec", programs + block], capture_output=True, text=True, env=variables)
        for block in blocks(page, "sh")
    ]


def test_the_story_of_the_flax_port_is_true(here):
    needs("flax")
    runs = run_blocks("dumps.md", here)
    assert [run.returncode for run in runs] == [1, 0], runs[0].stderr
    for run, shown in zip(runs, blocks("dumps.md", "text")[1:]):
        assert set(shown.splitlines()) <= set(run.stdout.splitlines())


@pytest.mark.parametrize(("page", "framework"), [("transfer.md", "torch"), ("keras.md", "tensorflow")])
def test_the_story_collapses_and_is_diagnosed(here, page, framework):
    needs(framework)
    runs = run_blocks(page, here)
    assert [run.returncode for run in runs] == [0, 0, 1], runs[-1].stderr
    cloud, laptop = (int(re.search(r"accuracy (\d+)%", run.stdout)[1]) for run in runs[:2])
    assert cloud >= 95 and laptop <= 80
    for run, shown in zip(runs[1:], blocks(page, "text")):
        assert set(shown.splitlines()) <= set(run.stdout.splitlines())


def test_the_python_examples_run(here, capsys):
    for page in ("api.md", "format.md"):
        exec(blocks(page, "python")[0], {})
    printed = capsys.readouterr().out
    assert "0 forward precision" in printed and "1 (2, 8, 14, 14)" in printed


def test_the_architecture_picture_is_the_import_rule():
    drawn = [re.split(r"\s{2,}", line)[0] for line in blocks("architecture.md", "text")[0].splitlines()]
    rule = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    assert drawn == re.findall(r'"(.*?)"', rule)


def test_the_diagnosis_knows_no_framework_by_name():
    names = re.compile(r"torch|\baten\b|cudnn|onnx|keras|tensorflow|\bjax\b|inductor|BatchNorm", re.I)
    files = (ROOT / "divergence" / "diagnosis").rglob("*.py")
    assert [file.name for file in files if names.search(file.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize(
    ("page", "names"), [("compare.md", spec.CHOICES), ("verdict.md", terms.CAUSES), ("format.md", VARIABLES)]
)
def test_reference_lists_are_complete(page, names):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_version_devices_and_usage_errors(capsys):
    assert cli.run(["--version"]) == 0 and capsys.readouterr().out.startswith("divergence 0.")
    assert cli.run(["devices"]) == 0 and "tf32=" in capsys.readouterr().out
    assert cli.run(["compare"]) == cli.run(["compare", "m.pt", "--nonsense"]) == 2


@pytest.mark.parametrize("command", [[], ["compare"], ["run"], ["diff"], ["repro"]])
def test_help_shows_no_python_types(command, capsys):
    assert cli.run([*command, "--help"]) == 0
    assert not re.search(r"<(bool|str|list|int|float|path)", capsys.readouterr().out)


def test_help_imports_nothing_heavy():
    code = "import sys; from divergence import cli; cli.run(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "typer" in loaded and not {"torch", "numpy", "h5py"} & set(loaded)
