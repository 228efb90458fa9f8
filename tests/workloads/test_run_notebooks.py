"""`run notebook.ipynb`."""

import json

import nbformat
import pytest

from divergence.sides import observed

MODEL = "import os, torch\nfrom helper import SEED\ntorch.manual_seed(SEED)\nnet = torch.nn.Linear(4, 2)"


def write(path, *cells, tags=(), **metadata):
    path.parent.mkdir(exist_ok=True)
    (path.parent / "helper.py").write_text("SEED = 0")
    made = [
        nbformat.v4.new_code_cell(cell, metadata={"tags": list(tags) * ("1 / 0" in cell)}) for cell in cells
    ]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_markdown_cell("# Title"), *made], metadata=metadata
    )
    path.write_text(nbformat.writes(notebook), encoding="utf-8-sig")
    return path.read_bytes()


def test_cells_run_as_in_jupyter_and_a_finding_names_its_cell(here, shell, verdict):
    path = here / "my notes" / "scores.ipynb"
    before = write(
        path,
        "%env MODE=test\n" + MODEL,
        "%autosave 60\nimport asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 40))",
        "word = !echo hello\nawait task + 2",
        "assert (_, word, os.environ['MODE'], os.path.exists('helper.py')) == (42, ['hello'], 'test', True)",
        "%%capture\nscale = float(os.environ['SCALE'])",
        "display('shown')\nnet(torch.ones(1, 4) * scale)",
    )
    for name, scale in (("a.h5", "1"), ("b.h5", "2")):
        done = shell("run", "-o", name, path, SCALE=scale, IPYTHONDIR=str(here / "ipython"))
        assert done.returncode == 0 and "shown" in done.stdout, done.stdout + done.stderr
    status, report = verdict("diff", "a.h5", "b.h5")
    assert (status, report["findings"][0]["source"]) == (
        1,
        "scores.ipynb cell 6:2: net(torch.ones(1, 4) * scale)",
    )
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("cell", "tags", "status"),
    [
        ("1 / 0", (), 1),
        ("1 / 0", ("raises-exception",), 0),
        ("1 / 0", ("skip-execution",), 0),
        ("raise SystemExit(3)", (), 3),
    ],
)
def test_a_cell_that_fails_ends_the_run_and_keeps_the_trace(here, shell, cell, tags, status):
    write(here / "n.ipynb", MODEL, "net(torch.ones(1, 4))", cell, "print('the end')", tags=tags)
    done = shell("run", "-o", "a.h5", "n.ipynb", IPYTHONDIR=str(here / "ipython"))
    assert (done.returncode, "the end" in done.stdout, (here / "a.h5").exists()) == (status, not status, True)


@pytest.mark.parametrize("text", ["", "{", "[]", json.dumps({"nbformat": 4}), json.dumps({"nbformat": 9})])
def test_what_is_no_notebook_is_refused(here, capsys, text):
    from divergence import cli

    (here / "n.ipynb").write_text(text)
    assert cli.run(["run", "n.ipynb"]) == 2 and "could not be read as a notebook" in capsys.readouterr().err


def test_another_language_and_a_missing_extra_are_refused(here, capsys, monkeypatch):
    from divergence import cli

    write(here / "n.ipynb", "x <- 1", kernelspec={"name": "ir", "display_name": "R", "language": "R"})
    assert cli.run(["run", "n.ipynb"]) == 2 and "a notebook for R" in capsys.readouterr().err
    monkeypatch.setattr(observed, "find_spec", lambda _: None)
    assert cli.run(["run", "n.ipynb"]) == 2 and "[notebook]" in capsys.readouterr().err
