"""`divergence demo` makes a real diagnosis."""

from pathlib import Path

import torch

from divergence import cli, demo
from divergence.trace.reader import Trace


def test_the_demo_confirms_one_cause_and_replaces_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    earlier = [Path("divergence-demo.h5"), Path("divergence-demo.html")]
    for path in earlier:
        path.write_text("earlier")

    assert cli.run(["demo"]) == 0

    said = capsys.readouterr()
    assert "block2.norm2" in said.out and "divergence-demo-2.html" in said.out and "float16" in said.err
    assert [path.read_text() for path in earlier] == ["earlier", "earlier"]
    assert "block2.norm2" in Path("divergence-demo-2.html").read_text(encoding="utf-8")
    with Trace("divergence-demo-2.h5") as trace:
        result = trace.result()
    found = [(f.layer, f.cause, f.op.name, f.side, f.confirmed) for f in result.findings]
    assert found == [("block2.norm2", "overflow", "pow", 1, True)]
    assert {"rounding", "inherited"} <= {row.status for row in result.rows}


def test_the_demo_fails_when_there_is_nothing_to_confirm(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        demo.RMSNorm, "forward", lambda self, x: torch.rms_norm(x, x.shape[-1:], self.weight, 1e-5)
    )
    assert cli.run(["demo"]) == 2
    assert "no confirmed cause" in capsys.readouterr().err
