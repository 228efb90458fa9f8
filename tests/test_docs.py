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


def steps(page):
    """Each `sh` block of a page, with the output that is shown right after it. `shell` blocks are not run."""
    pattern = r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(pattern, (DOCS / page).read_text(encoding="utf-8"), re.S)


def run_steps(page, folder):
    """In a copy of the examples."""
    shutil.copytree(DOCS / "examples", folder, dirs_exist_ok=True)
    programs = 'python() { "$PYTHON" "$@"; }; divergence() { "$PYTHON" -m divergence "$@"; }\n'
    variables = {**os.environ, "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
    variables["KERAS_BACKEND"] = "tensorflow"
    return [
        subprocess.run(["bash", "-c", programs + commands], capture_output=True, text=True, env=variables)
        for commands, _ in steps(page)
    ]


def without_figures(text):
    """What another processor may change: errors, ULP, counts and ids. A layer's number stays."""
    text = re.sub(r"\d\.\de[-+]\d+|\d+(st|nd|rd|th)\b|(over |under )?\d+%", "N", " ".join(text.split()))
    text = re.sub(r"; \d+ of \d+ rows part", "", text)
    text = re.sub(r"(median|p99|max|id|row|token in) (N|[\d,]*\d)", r"\1 N", text)
    return re.sub(r"\d+ of \d+|(from|to|is) 0\b", lambda found: f"{found[1]} N" if found[1] else "N", text)


NEEDS = {
    "how-to/dump.md": ["flax"],
    "how-to/keras.md": ["tensorflow"],
    "how-to/onnx.md": ["onnx", "onnxruntime"],
    "how-to/tokens.md": ["transformers"],
}
GUIDES = ["tutorial.md", *(f"how-to/{page.name}" for page in sorted((DOCS / "how-to").glob("*.md")))]


@pytest.mark.parametrize("page", GUIDES)
def test_the_story_of_each_page_is_true(here, page):
    needs(*NEEDS.get(page, ()))
    runs = run_steps(page, here)
    assert any(shown for _, shown in steps(page))
    for run, (_, shown) in zip(runs, steps(page)):
        assert run.returncode in (0, 1), run.stderr
        for paragraph in re.split(r"\n(?=\S)", shown):
            assert without_figures(paragraph) in without_figures(run.stdout), run.stdout
    if page in ("how-to/machines.md", "how-to/keras.md"):
        cloud, laptop = (int(re.search(r"accuracy (\d+)%", run.stdout)[1]) for run in runs[:2])
        assert cloud >= 95 and laptop <= 80


def test_the_glossary_is_short_and_every_guide_can_be_found():
    assert len(re.findall(r"^\| \w", (DOCS / "glossary.md").read_text("utf-8"), re.M)) - 1 <= 15
    symptoms = (DOCS / "symptoms.md").read_text("utf-8")
    assert [page for page in GUIDES[1:] if f"({page}" not in symptoms] == []


def test_the_python_examples_run(here, capsys):
    for page in ("reference/api.md", "reference/format.md"):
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
    text = (DOCS / "reference" / page).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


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
