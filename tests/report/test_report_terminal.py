import io
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console
from synthetic_results import (
    FOR_PEOPLE,
    fault,
    header,
    huge,
    named,
    recorded,
    repeated,
    result,
    tf32,
    trained,
)

from divergence.report import terminal
from divergence.report.text import tail, wrap
from divergence.trace.schema import Unchecked


def shown(made, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    terminal.show(Console(file=file, width=80, **options), made)
    file.flush()
    return file.buffer.getvalue().decode(encoding)


def test_the_screen_of_a_fault_behind_tf32():
    assert (
        terminal.plain(result(tf32(), fault()))
        == """\
DIVERGED  block2.conv (Conv2d), forward pass
          This is a real fault, not rounding. TF32 comes before it, in stem.
Source    net.py:12: y = self.conv(x)
Cause     kernel (confirmed): convolution disagrees with float64
Op        convolution(input=float32[4,8,16,16] strides (2048,1,128,8),
          weight=float32[8,8,3,3], groups=1)
At fault  cuda is 1.0e-04 from the float64 result; cpu is 2.0e-07
Pattern   only in the last channel; worst at [1,7,2,3]: 0.5625, not 0.5
Error     1.0e-04 relative in its output; rounding explains up to 7.6e-06
ULP       median 1,190, p99 2,200, max 2,301 in float32
Effect    fixing this layer takes the output error from 4.0e-03 to 2.0e-04
Outputs   4.0e-03 relative, 1 of 4 predictions changed

Fix       Use cudnn=off (side: cuda). That cures this layer (its error falls to
          2.0e-07):
            torch.backends.cudnn.enabled = False
          It is still a fault to report.
Also      #1 TF32 in 3 layers, such as stem, forward, 3% of the output error
Sides     cpu  vs  cuda
Differs   torch 2.13.0 vs 2.11.0, tf32 off vs on
Batch     seeded, 4x3x32x32
Next      divergence repro result.h5 -o repro"""
    )


LONGEST_REMEDY = ("tf32=off", "sdpa=math", "deterministic=on", "threads=1", "cudnn=off", "hashseed=0")
CROWDED = {
    "huge": huge(calls=400),
    "wide": named("\u5c64" * 200),
    "escapes": named("\x1b[2J\n" * 50),
    "tf32": replace(huge(calls=9), findings=[tf32(layers=[f"layer{n}" for n in range(999)])]),
    "repeat": repeated(fault(reason="nondeterministic"), outcomes=2, remedy=LONGEST_REMEDY),
    "steps": trained(1000),
    "recorded": recorded(*[fault(side=0)] * 50),
    "inconclusive": result(verdict="inconclusive", unchecked=[Unchecked("x" * 300, "why " * 99, True)] * 40),
}


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("case", CROWDED)
def test_any_result_fits_one_screen(case, encoding):
    lines = shown(CROWDED[case], encoding).splitlines()
    assert len(lines) < 24 and max(map(cell_len, lines)) <= 80
    assert any(line.startswith("Next") for line in lines)


def test_a_crowded_screen_keeps_the_answer_and_counts_the_rest():
    text = terminal.plain(CROWDED["huge"])
    for label in ("Cause", "Error", "ULP", "At fault", "Unchecked", "torch.backends.cudnn.enabled = False"):
        assert label in text
    assert text.splitlines()[0].endswith("encoder.block.200")
    hidden = next(line for line in text.splitlines() if line.startswith("More"))
    assert f"{199 - text.count('#2 ') - text.count('#3 ')} other findings" in hidden and "unchecked" in hidden


@pytest.mark.parametrize("case", CROWDED)
def test_an_essential_gap_is_always_on_the_screen(case):
    gaps = [*[Unchecked("a trifle", "why")] * 9, Unchecked("the backward pass", "the GPU has none", True)]
    made = replace(CROWDED[case], unchecked=gaps, path=f"/data/{'runs/' * 40}result.h5")
    assert "Unchecked the backward pass (essential): the GPU has none" in terminal.plain(made)


def test_a_long_command_stays_whole_and_its_rows_are_counted():
    path = f"/data/{'runs/' * 25}result.h5"
    lines = terminal.plain(replace(CROWDED["huge"], path=path)).splitlines()
    assert lines[-1].endswith(f"divergence repro {path} -o repro")
    assert sum(-(-len(line) // 80) for line in lines) < 24


def test_all_hides_nothing():
    names = [f"layer{n}" for n in range(40)]
    gaps = [Unchecked(f"thing{n}", "why") for n in range(20)]
    findings = [fault(name, detail=f"about {name}!") for name in names[:9]]
    made = result(*findings, names=names, notes=[f"note{n}." for n in range(20)], unchecked=gaps)
    text = terminal.plain(made, all_layers=True)
    assert all(text.count(f"  {name} (Conv2d)") >= 2 for name in names)
    assert all(item in text for item in [*made.notes, *(f"{gap.what}:" for gap in gaps)])
    assert all(finding.detail in text for finding in findings)
    assert "layout=contiguous: no cure" in text and "More" not in text


def test_names_are_neither_markup_nor_escapes():
    text = shown(named("[red]a\x1b[2J\nb:smile:"), force_terminal=True, color_system="standard")
    assert "[red]a\\x1b[2J\\nb:smile:" in text and "\x1b[2J" not in text


@pytest.mark.parametrize("kind", FOR_PEOPLE)
@pytest.mark.parametrize("name", ["0", "1.2"])
def test_a_layer_named_by_a_number_is_no_count(kind, name):
    text = FOR_PEOPLE[kind](result(tf32(layer=name, layers=[name, "3"]), fault(), names=[name, "3"]))
    assert f"before it, in layer {name}." in " ".join(text.split()) and f"as {name}" not in text


def test_a_flag_stays_with_its_value():
    assert wrap("To accept it, pass --allow tie.", 27) == ["To accept it, pass", "--allow tie."]


def test_a_long_name_keeps_its_end():
    assert tail("model.encoder.layers.11.attention.query", 29) == "...layers.11.attention.query"


def test_colour_adds_no_words():
    made = result(tf32(), fault())
    assert shown(made).splitlines() == terminal.plain(made).splitlines()
    assert "\x1b[1;31m" in shown(made, force_terminal=True, color_system="standard", no_color=False)


@pytest.mark.parametrize(
    ("path", "word"),
    [
        (r"out\a.h5", r"out\a.h5"),
        (r"D:\my runs\a.h5", r'"D:\my runs\a.h5"'),
        ('a"&$(b)%c%.h5', '"a?&?(b)?c?.h5"'),
    ],
)
def test_the_next_command_suits_a_windows_shell(path, word, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert f"divergence report {word} --html" in terminal.plain(result(path=path))


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
@pytest.mark.parametrize("name", ["a b.h5", "it's $(true).h5", "new\nline.h5", "-o.h5"])
def test_the_next_command_names_the_file_to_a_shell(name, tmp_path, monkeypatch):
    home, here = tmp_path / "alice", tmp_path / "project"
    here.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    for folder in (home, here):
        command = (
            terminal.plain(result(fault(), path=str(folder / name))).splitlines()[-1].removeprefix("Next")
        )
        word = subprocess.check_output(
            ["bash", "-c", f'divergence() {{ printf %s "$2"; }}; {command}'], text=True
        )
        assert here / word == folder / name and not word.startswith("-")
        assert "alice" not in command


def test_devices_lists_hardware_and_settings():
    file = io.StringIO()
    sides = header().sides
    sides[0].environment["hardware"] = "A [bold] processor"
    terminal.show_devices(Console(file=file, width=80), sides)
    assert file.getvalue().splitlines()[:3] == [
        "cpu       A [bold] processor",
        "  Versions  torch=2.13.0  python=3.11.7",
        "  Settings  tf32=off  threads=2",
    ]
