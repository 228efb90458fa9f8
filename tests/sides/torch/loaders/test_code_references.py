"""`file.py:name` and `package.module:name`."""

import random

import numpy as np
import pytest
import torch

from divergence.sides.loading.code import resolve
from divergence.sides.torch import loaders
from divergence.spec import Source

CODE = """
import argparse, random
import numpy as np, torch
from torch import nn
from widths import WIDTH

argparse.ArgumentParser().parse_args()
instance = nn.Linear(WIDTH, 2)

class Sized(nn.Linear):
    def __init__(self, width, bias=True):
        super().__init__(width, 2, bias)

def pair():
    return nn.Linear(WIDTH, 2), torch.randn(5, WIDTH) + random.random() + np.random.rand()

def wrapped():
    return nn.DataParallel(nn.Sequential(nn.DataParallel(nn.Linear(WIDTH, 2))))

def compiled():
    return torch.compile(nn.Sequential(nn.Linear(WIDTH, 2)))

def lazy():
    return nn.LazyLinear(2)

def broken():
    raise KeyError("width")

def number():
    return 3
"""


@pytest.fixture
def code(here):
    folder = here / "my modèls+1"
    folder.mkdir()
    (folder / "widths.py").write_text("WIDTH = 3")
    (folder / "nets.py").write_text("\ufeff" + CODE, newline="\r\n", encoding="utf-8")
    return str(folder / "nets.py")


@pytest.mark.parametrize("name", [":instance", ":pair", ":wrapped", ":compiled", ""])
def test_each_kind_of_name_gives_a_plain_model(code, name):
    subject = loaders.load(Source(code + name))
    assert subject.model(*subject.batch[0]).shape[1] == 2
    assert set(subject.layers) <= {"", "0"}


def test_a_class_takes_arguments(code):
    model = loaders.load(Source(f"{code}:Sized", arguments=("width=7", "bias=false"))).model
    assert (model.in_features, model.bias) == (7, None)


def test_an_unseeded_factory_is_the_same_each_time_and_the_generators_are_restored(code):
    found = []
    for seed in (1, 2):
        draws = []
        for load in (False, True):
            torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
            if load:
                found.append(loaders.load(Source(f"{code}:pair")))
            draws.append((torch.rand(1).item(), np.random.rand(), random.random()))
        assert draws[0] == draws[1]
    a, b = found
    assert torch.equal(a.model.weight, b.model.weight) and torch.equal(a.batch[0][0], b.batch[0][0])


def test_a_lazy_model_is_compared(code, verdict):
    status, report = verdict(
        "compare", f"{code}:lazy", "--shape", "4,6", "--devices", "cpu,cpu+dtype=float64"
    )
    assert (status, report["verdict"]) == (0, "rounding")


def test_packages_and_relative_imports(here):
    (here / "zoo_pkg").mkdir()
    (here / "zoo_pkg/__init__.py").touch()
    (here / "zoo_pkg/sizes.py").write_text("WIDTH = 5")
    (here / "zoo_pkg/net.py").write_text(
        "from torch import nn\nfrom .sizes import WIDTH\nm = nn.Linear(WIDTH, 1)"
    )
    for name in ("zoo_pkg/net.py:m", "zoo_pkg.net:m"):
        assert loaders.load(Source(name)).batch[0][0].shape == (4, 5)


def test_two_files_of_one_name_stay_apart(here):
    for width in (2, 3):
        (here / str(width)).mkdir()
        (here / f"{width}/model.py").write_text(f"import torch\nm = torch.nn.Linear({width}, 1)")
    assert [resolve(f"{width}/model.py:m").in_features for width in (2, 3, 2)] == [2, 3, 2]


def test_weights_pick_among_several_classes(project, here, refused):
    with (here / "train.py").open("a") as file:
        file.write("\nclass Loss(nn.MSELoss): pass\n")
    torch.save(project.model.state_dict(), "w.pt")
    assert loaders.load(Source("w.pt", "train.py")).description == "w.pt in train.py:Net"
    assert "several models: Net, Loss" in refused("train.py")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["{}:Missing"], "it defines instance, Sized, pair"),
        (["{}:Sized"], "Add --arg width=VALUE"),
        (["{}:Sized", "--arg", "wdth=3"], "It takes: width, bias"),
        (["{}:Sized", "--arg", "width"], "is not NAME=VALUE"),
        (["{}:broken"], "failed at nets.py:27: KeyError: 'width'"),
        (["{}:number"], "gives int, not a model"),
        (["{}:lazy"], "Add --shape or --input"),
        (["absent.py:Net"], "There is no file absent.py"),
        (["absent.module:Net"], "No module named 'absent'"),
    ],
)
def test_mistakes_are_named(code, refused, words, expected):
    assert expected in refused(*(word.format(code) for word in words))
