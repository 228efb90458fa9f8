from dataclasses import replace

import pytest
from synthetic_results import FORMATS, fault, named, result

from divergence.numerics.pattern import Element
from divergence.report import privacy
from divergence.report.privacy.scrubber import Scrubber


@pytest.fixture(autouse=True)
def someone(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/alice")
    monkeypatch.setenv("USERPROFILE", "/srv/people/alice")
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setattr("platform.node", lambda: "gpu-node-17")


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("/home/bob/project/net.py:12: y = f(x)", "net.py:12: y = f(x)"),
        ("in /home/bob", "in ~"),
        ("in /srv/people/alice", "in ~"),
        ("load('/Users/Bob Smith/My Models/net.pt')", "load('net.pt')"),
        ("load('/scratch/bob/My Models/net.pt')", "load('net.pt')"),
        (r"C:\Users\bob\net.pt", "net.pt"),
        (r"\\server\share\net.pt", "net.pt"),
        ("--input=/scratch/bob/x.pt -o /tmp/r.h5", "--input=x.pt -o r.h5"),
        ("cpu+python=/opt/bob/env/bin/python", "cpu+python=python"),
        ("../../bob/net.pt and ~bob/x.pt", "net.pt and x.pt"),
        ("https://bob:secret@files.example/a/net.pt?key=1", "net.pt"),
        ("bob@cluster:/data/net.pt", "net.pt"),
        ("net.py:3: x = np.load('data/acme files/x.npy')", "net.py:3: x = np.load('x.npy')"),
        ('net.py:3: root = f"/srv/{acme}/merger"', 'net.py:3: root = f"..."'),
        ("OSError: cannot open /srv/a b, (c) [d]/Bob's/合併/x.npy now", "OSError: cannot open x.npy now"),
        ('OSError: no file: "/srv/Bob\'s files/x.npy"', 'OSError: no file: "x.npy"'),
        ("OSError: no file: 'D:\\\\acme files\\\\x.npy'", "OSError: no file: 'x.npy'"),
        (r"OSError: D:\acme files (old)\x.npy or /srv/a b/y.npy", "OSError: x.npy or y.npy"),
        ("OSError: nothing in /srv/merger", "OSError: nothing in ..."),
        ("OSError: nothing in '/srv/acme files'", "OSError: nothing in '...'"),
        ("OSError: data/merger/x.npy is empty", "OSError: x.npy is empty"),
        ("runs/alice/net.pt on gpu-node-17", "runs/.../net.pt on ..."),
    ],
)
def test_what_identifies_someone_goes(private, public):
    assert Scrubber().text(private) == public


@pytest.mark.parametrize(
    "text",
    [
        "y = a / b / c",
        "x.sum()/n/2",
        "a // b",
        "q @ k",
        "y = a /b + c/d",
        "y = x/self.scale",
        "y = (a + b) /self.scale",
        "parts = name.split('/') + ['a\\n']",
        "the model's input/output and the side's",
        "microsoft/resnet-50",
        "models/net.py:build",
        "alice.fc",
    ],
)
def test_code_and_relative_names_stay(text):
    assert Scrubber().text(text) == text


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("home", ["/srv/people/alice", "/home/alice"])
def test_no_field_leaks_a_home(kind, home):
    made = named(f"{home}/net")
    made.path = "/srv/people/alice/runs/result.h5"
    text = FORMATS[kind](made)
    assert "alice" not in text and "result.h5" in text


def test_what_the_command_names_is_known_whatever_its_form():
    scrubber = Scrubber(["--input=acme files/a, b/x.npy", "--arg", "who=['ann', {'pin': 4821}]"])
    assert scrubber.text("read acme files/a, b/y.npy") == "read y.npy"
    assert scrubber.text("KeyError: ann, 4821 in acme files") == "KeyError: ..., ... in ..."
    assert scrubber.text("the layer ann") == "the layer ann"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_result_from_an_earlier_release_comes_out_clean(kind):
    detail = (
        "auth_method is 'swordfish' on side 0 and 'gelu' on side 1; pin is 4821 on side 0 and 1 on side 1"
    )
    made = result(fault(detail=detail), notes=["It failed (OSError: hunter2 may not read acme files/x.npy)."])
    made.header = replace(
        made.header,
        command_line="divergence compare 'acme files/merger' --arg login=hunter2 '-oacme files/r.h5' "
        "--devices 'cpu,cpu+python=acme files/bin/python'",
        model="merger (BertModel)",
        training={"steps": 2, "optimizer": "sgd", "targets": "/srv/a (acme)/y.pt", "loss": "acme/l.py:f"},
    )
    made.header.sides[0].environment["transformers"] = "4.56"
    made.next_command = "divergence compare MODEL --against '/srv/a [acme]/a.h5'"
    text = FORMATS[kind](made)
    if kind not in ("json", "markdown", "html"):
        text = text.replace("'/srv/a [acme]/a.h5'", "a.h5")  # the terminal's next command must run
    assert [word for word in ("acme", "merger", "hunter2", "swordfish", "4821") if word in text] == []
    assert "a.h5" in text and "gelu" in text


def test_a_model_id_is_no_path():
    made = result(fault())
    command, model = "divergence compare net.py:build owner/bert", "net.py:build and owner/bert (BertModel)"
    made.header = replace(made.header, command_line=command, model=model)
    made.header.sides[1].environment["transformers"] = "4.56"
    header = privacy.public(made).header
    assert (header.command_line, header.model) == (command, model)


@pytest.mark.parametrize("kind", FORMATS)
def test_at_most_three_values_of_a_tensor_show(kind):
    worst = tuple(Element((n,), (7001.0 + n, 0.0)) for n in range(9))
    text = FORMATS[kind](result(fault(pattern=replace(fault().pattern, worst=worst))))
    assert "7001" in text and "7004" not in text


def test_the_callers_result_is_untouched():
    made = named("/home/alice/net\n")
    for render in FORMATS.values():
        render(made)
    assert made == named("/home/alice/net\n")
