"""The file format, and files from strangers."""

import getpass
import json
import shutil
import socket
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import divergence
from divergence import cli
from divergence.numerics import sketch
from divergence.reasons import MEANINGS
from divergence.trace.migrate import migrated
from divergence.trace.result import Finding
from divergence.trace.writer import Writer
from tests.support import zoo
from tests.support.cases import CASES, answers
from tests.support.faults import PAIR

FIXTURES = Path(__file__).parents[1] / "fixtures"
INDEX = "side0/rank0/run0/step0/free/index"


def test_tensors_are_bit_exact_and_keep_their_strides(tmp_path):
    x = torch.randn(2, 3, 4, 5)
    x.view(torch.int32)[0, 0, 0, 0] = 0x7FC12345  # a NaN with a payload
    model = zoo.chain(turn=zoo.Net(lambda self, x: x.transpose(1, 2)[1:]), a=nn.Linear(5, 2))
    divergence.compare(model, x, devices="cpu,cpu+dtype=bfloat16", output=tmp_path / "r.h5")
    with divergence.open_trace(tmp_path / "r.h5") as trace:
        assert trace.layers() == ["", "turn", "a"]
        assert trace.tensor("", "input").tobytes() == x.numpy().tobytes()
        assert (trace.tensor("turn", side=1) == x.transpose(1, 2)[1:].bfloat16().float().numpy()).all()
        assert trace.tensor("a", "param_grad", "weight", side=1).shape == (2, 5)
        turned = trace.recording(trace.keys[0]).slots()["turn", 0, "output", ""].tensor
        assert (turned.strides, turned.offset) == ((60, 5, 20, 1), 60)


def test_plain_h5py_reads_it_and_equal_tensors_are_stored_once(tmp_path):
    model, x = zoo.cnn()
    divergence.compare(model, x, devices="cpu,cpu", output=tmp_path / "r.h5")
    with h5py.File(tmp_path / "r.h5") as file:
        indexes = [json.loads(file[INDEX.replace("side0", side)][0]) for side in ("side0", "side1")]
        refs = [{(e["layer"], e["role"]): e["tensor"]["ref"] for e in index["entries"]} for index in indexes]
        assert refs[0] == refs[1] and refs[0]["stem", "output"] == refs[0]["first", "input"]
        assert (file[refs[0]["stem", "output"]][()] == model.stem(x).detach().numpy()).all()


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump")
def test_h5dump_reads_it():
    done = subprocess.run(["h5dump", FIXTURES / "v1-result.h5"], capture_output=True, text=True, check=True)
    assert '"verdict":"diverged"' in done.stdout and "H5T_IEEE_F32LE" in done.stdout


def test_a_result_keeps_each_findings_operands(tmp_path):
    model, x = zoo.cnn()
    with CASES["weight gradient"].fault():
        divergence.compare(model, x, devices=PAIR, output=tmp_path / "r.h5")
    with divergence.open_trace(tmp_path / "r.h5") as trace:
        (finding,) = trace.result().findings
        assert (
            trace.get(finding.operands["state down.weight"]).data == model.down.weight.detach().numpy()
        ).all()
        assert trace.get(finding.op.operands[0]).shape == (4, 24, 8, 8)


@pytest.mark.parametrize(
    "name", [f"v{n}-{kind}.h5" for n in (1, 2, 3) for kind in ("result", "trace", "light")]
)
def test_every_released_format_opens_whole(name):
    with divergence.open_trace(FIXTURES / name) as trace:
        entries = [entry for key in trace.keys for entry in trace.verified(key).entries]
        assert {"input", "output", "grad", "param_grad", "draw"} <= {entry.role for entry in entries}
        assert [name for name in trace.layers() if name != "norm"] == ["", "a", "act", "drop", "b"]
        assert trace.tensor("", "batch").tolist() == (np.arange(48).reshape(6, 8) / 16 - 1).tolist()
        assert trace.header.sides[0].environment["torch"].startswith("2.13")


def test_format_version_1_still_means_the_same():
    with divergence.open_trace(FIXTURES / "v1-result.h5") as trace:
        assert answers(trace.result()) == [("a", "forward", "precision", "addmm")]
    with (
        divergence.open_trace(FIXTURES / "v1-trace.h5") as full,
        divergence.open_trace(FIXTURES / "v1-light.h5") as light,
    ):
        slot = "a", 0, "output", ""
        tensor, drawn = (trace.recording(trace.keys[0]).slots()[slot].tensor for trace in (full, light))
        again = sketch.unpack("float32", sketch.sketch(full.get(tensor)))
        np.testing.assert_allclose(
            again.projections, sketch.unpack("float32", drawn.sketch).projections, rtol=1e-5, atol=1e-6
        )
    assert divergence.diff(FIXTURES / "v1-trace.h5", FIXTURES / "v1-light.h5").verdict == "identical"
    model = zoo.fixture()[0]
    assert divergence.compare(model, against=FIXTURES / "v1-trace.h5").verdict in ("identical", "rounding")


@pytest.mark.parametrize("old", ["v1-trace.h5", "v1-light.h5", "v2-trace.h5"])
@pytest.mark.parametrize("new", ["v2-light.h5", "v3-trace.h5", "v3-light.h5"])
def test_traces_of_two_formats_can_be_compared(old, new):
    assert divergence.diff(FIXTURES / old, FIXTURES / new).exit_status == 0
    assert divergence.diff(FIXTURES / new, FIXTURES / old).exit_status == 0


def test_what_format_1_lacks_is_listed_and_is_no_finding():
    model = zoo.fixture()[0]
    model.b.register_forward_hook(lambda layer, _, output: setattr(layer, "kept", output.detach()))
    result = divergence.compare(model, against=FIXTURES / "v1-trace.h5")
    assert result.exit_status == 0 and any("format 1" in item.reason for item in result.unchecked)


def test_format_2_keeps_the_control_and_the_tried_fix():
    with divergence.open_trace(FIXTURES / "v2-light.h5") as trace:
        assert 1e-7 < trace.recording(trace.keys[0]).slots()["b", 0, "output", ""].control.rel < 1e-4
    with divergence.open_trace(FIXTURES / "v2-result.h5") as trace:
        assert trace.result().findings[0].fix.modules == (("a", None), ("norm", "float16"))


def _editing(change):
    def spoil(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return spoil


def _index(change):
    def edit(file):
        index = json.loads(file[INDEX][0])
        change(index)
        del file[INDEX]
        file[INDEX] = np.array([json.dumps(index).encode()])

    return _editing(edit)


def _virtual(file):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
    file.create_virtual_dataset("v", layout)


def _flip_a_bit(path):
    with h5py.File(path) as file:
        ref = json.loads(file[INDEX][0])["entries"][3]["tensor"]["ref"]
        offset = file[ref].id.get_offset()
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


SPOILED = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated or corrupt"),
    "empty": (lambda path: path.write_bytes(b""), "not an HDF5 file"),
    "missing": (Path.unlink, "no file"),
    "foreign": (lambda path: h5py.File(path, "w").close(), "not a divergence trace"),
    "newer": (_editing(lambda file: file.attrs.modify("version", 99)), "Upgrade"),
    "flipped bit": (_flip_a_bit, "checksum"),
    "external link": (
        _editing(lambda f: f.__setitem__("x", h5py.ExternalLink("other.h5", "/"))),
        "external link",
    ),
    "soft link": (_editing(lambda f: f.__setitem__("x", h5py.SoftLink("/header"))), "soft or external"),
    "external storage": (
        _editing(lambda f: f.create_dataset("x", (4,), "u1", external="other.h5")),
        "another file",
    ),
    "virtual": (_editing(_virtual), "another file"),
    "absurd size": (_editing(lambda f: f.create_dataset("x", (10**12,), "f4", chunks=(4,))), "does not hold"),
    "wrong type": (_index(lambda index: index["calls"][0].update(layer=3)), "expected str"),
    "wild position": (_index(lambda index: index["entries"][2].update(owner=999)), "outside the index"),
    "wild shape": (_index(lambda index: index["entries"][2]["tensor"].update(shape=[10**9] * 2)), "corrupt"),
    "no calls": (_index(lambda index: index.update(calls=[], entries=[])), "corrupt"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_bad_trace_is_refused_clearly(here, capsys, name):
    spoil, words = SPOILED[name]
    spoil(Path(shutil.copy(FIXTURES / "v1-trace.h5", "bad.h5")))
    assert cli.run(["diff", str(FIXTURES / "v1-light.h5"), "bad.h5"]) == 2
    message = capsys.readouterr().err
    assert words in message and "Traceback" not in message
    assert {path.name for path in here.iterdir()} <= {"bad.h5"}


def test_no_damaged_byte_gives_a_crash_or_another_verdict(here, capsys):
    whole = (FIXTURES / "v1-trace.h5").read_bytes()
    for position in np.random.default_rng(0).integers(0, len(whole), 60):
        (here / "bad.h5").write_bytes(
            whole[:position] + bytes([whole[position] ^ 0xFF]) + whole[position + 1 :]
        )
        assert cli.run(["diff", str(FIXTURES / "v1-trace.h5"), "bad.h5", "-o", "r.h5"]) in (0, 2)
        assert "Traceback" not in capsys.readouterr().err


def test_a_trace_names_no_person_or_machine(here, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    shutil.copy(zoo.__file__, "models.py")
    assert cli.run(["record", f"{here}/models.py:cnn", "-o", str(here / "a.h5")]) == 0
    with h5py.File("a.h5") as file:
        text = (file["header"][0] + file[INDEX][0]).decode()
    for private in (
        "hunter2",
        str(here.parent),
        str(Path.home()),
        f'"{socket.gethostname()}"',
        f'"{getpass.getuser()}"',
    ):
        assert private not in text


def test_the_default_name_never_replaces_a_result(here, verdict):
    (here / "divergence.h5").write_text("earlier")
    for _ in range(2):
        verdict("compare", "tests.support.zoo:fixture", "--devices", "cpu,cpu")
    assert (here / "divergence.h5").read_text() == "earlier"
    assert sorted(path.name for path in here.glob("*.h5")) == [
        "divergence-2.h5",
        "divergence-3.h5",
        "divergence.h5",
    ]


def test_a_disk_that_is_too_small_is_refused_before_recording(tmp_path, monkeypatch):
    divergence.compare(*zoo.long_sums(), devices="cpu,cpu+dtype=float64", output=tmp_path / "r.h5")
    size = (tmp_path / "r.h5").stat().st_size
    monkeypatch.setattr(Writer, "free_space", lambda self: size // 2)
    with pytest.raises(divergence.DivergenceError, match="--layers"):
        divergence.compare(*zoo.long_sums(), devices="cpu,cpu+dtype=float64", output=tmp_path / "r.h5")
    monkeypatch.setattr(Writer, "free_space", lambda self: size // 8)
    with pytest.raises(divergence.DivergenceError, match="--layers"):
        divergence.compare(*zoo.long_sums(), devices="cpu,cpu+dtype=float64", light=True)
    monkeypatch.setattr(Writer, "free_space", lambda self: 2 * size)
    assert divergence.compare(*zoo.long_sums(), devices="cpu,cpu+dtype=float64").exit_status == 0


def test_format_2_keeps_the_shards_of_ranks():
    """Light traces of tests/support/ranks.py, in which one block's gradients are summed."""
    (found,) = divergence.diff(FIXTURES / "v2-one.h5", FIXTURES / "v2-ranks.h5").findings
    assert (found.layer, found.ranks, found.setting) == ("layers.0.mlp.down", [0, 1], "ranks:scaled-gradient")


def test_format_2_keeps_a_scripts_calls_targets_and_loop():
    with divergence.open_trace(FIXTURES / "v2-script.h5") as trace:
        assert [(key.step, key.part) for key in trace.keys] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        last = trace.verified(trace.keys[-1])
        assert trace.tensor("", "target").tolist() == [0, 1, 2, 0, 1, 2]
    assert (last.optimizer["lr"], last.clipping.threshold) == ("0.1", 0.1)
    assert list(last.computed) == ["cross_entropy 0"]


@pytest.mark.parametrize(
    ("version", "reason", "setting"), [(1, "tf32", "tf32"), (2, "overflow", None), (3, "overflow", None)]
)
def test_a_stored_finding_of_any_format_has_its_reason(version, reason, setting):
    with divergence.open_trace(FIXTURES / f"v{version}-result.h5") as trace:
        found = trace.result().findings[0]
    assert (found.layer, found.reason, found.setting) == ("a", reason, setting)


@pytest.mark.parametrize("reason", MEANINGS)
def test_a_finding_of_format_2_keeps_its_cause_and_setting(reason):
    finding = Finding("a", 0, "forward", reason, format="bfloat16")
    old = {"layer": "a", "phase": "forward", "cause": finding.cause, "setting": finding.setting}
    (new,) = migrated("result", {"findings": [old]}, 2)["findings"]
    again = Finding("a", 0, "forward", new["reason"], format=new.get("format"))
    assert (again.cause, again.setting) == (finding.cause, finding.setting)


def test_format_3_keeps_the_summary_of_every_step():
    """Both are of `Training("smooth", steps=8, rows=2)`, the second with the fault "rate" from step 6 on."""
    result = divergence.diff(FIXTURES / "v3-script.h5", FIXTURES / "v3-script-rate.h5")
    assert [(finding.step, finding.reason) for finding in result.findings] == [(6, "optimizer_options")]
