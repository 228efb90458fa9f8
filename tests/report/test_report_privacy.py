from dataclasses import replace

import pytest
from synthetic_results import FORMATS, fault, named, result

from divergence.numerics.pattern import Element
from divergence.report import privacy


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
        ("runs/alice/net.pt on gpu-node-17", "runs/.../net.pt on ..."),
    ],
)
def test_what_identifies_someone_goes(private, public):
    assert privacy.scrubber()(private, False) == public


@pytest.mark.parametrize(
    "text",
    [
        "y = a / b / c",
        "x.sum()/n/2",
        "a // b",
        "q @ k",
        "microsoft/resnet-50",
        "models/net.py:build",
        "alice.fc",
    ],
)
def test_code_and_relative_names_stay(text):
    assert privacy.scrubber()(text, False) == text


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("home", ["/srv/people/alice", "/home/alice"])
def test_no_field_leaks_a_home(kind, home):
    made = named(f"{home}/net")
    made.path = "/srv/people/alice/runs/result.h5"
    text = FORMATS[kind](made)
    assert "alice" not in text and "result.h5" in text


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
