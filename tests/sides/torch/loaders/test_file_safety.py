"""Without --trust, no code from a model or batch file runs."""

import os
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from divergence.sides.loading.code import resolve
from divergence.sides.torch import loaders
from divergence.spec import Source

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calls:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


WRITERS = {
    "zip": torch.save,
    "legacy": lambda value, name: torch.save(value, name, _use_new_zipfile_serialization=False),
    "protocol 4": lambda value, name: torch.save(value, name, pickle_protocol=4),
    "pickle": lambda value, name: pathlib.Path(name).write_bytes(pickle.dumps(value)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_pickle_that_would_create_a_file_is_refused(project, refused, here, writer):
    WRITERS[writer]({"weight": torch.ones(2), "note": Calls(os.mkdir, "created")}, "bad.pt")
    for words in (["bad.pt"], ["bad.pt", "--model", "train.py"], ["train.py:Net", "--input", "bad.pt"]):
        assert "--trust" in refused(*words)
    for option in ("--batches", "--targets"):
        assert "Nothing was run" in refused("train.py:Net", "--steps", "1", option, "bad.pt")
    assert not (here / "created").exists()


def test_the_refusal_says_what_the_file_asks_for_and_trust_allows_it(here, refused):
    model = nn.Linear(2, 2)
    model.note = Calls(os.mkdir, "created")
    torch.save(model, "model.pt")
    assert f"{os.name}.mkdir" in refused("model.pt")
    loaders.load(Source("model.pt", trust=True))
    assert (here / "created").exists()


def test_an_object_array_is_never_unpickled(project, refused, here):
    np.save("bad.npy", np.array([Calls(os.mkdir, "created")], object))
    assert "pickled Python objects" in refused("train.py:Net", "--input", "bad.npy")
    assert not (here / "created").exists()


HELPERS = """
import pathlib
from torch import nn

def write(name):
    pathlib.Path(name).touch()

class Logged(nn.Linear):
    def __init__(self, name):
        write(name)
"""


def test_a_file_cannot_call_the_users_functions_or_constructors(here, refused):
    (here / "helpers.py").write_text(HELPERS)
    torch.save(Calls(resolve("helpers.py:write"), "created"), "function.pt")
    torch.save([Calls(resolve("helpers.py:Logged"), "created")], "class.pt")
    assert "helpers.write" in refused("function.pt", "--model", "helpers.py")
    assert "no model or weights" in refused("class.pt", "--model", "helpers.py")
    assert not (here / "created").exists()


def test_a_module_is_not_imported_because_a_file_names_it(project, refused, here):
    (here / "named.py").write_text(
        "from torch import nn\nopen('imported', 'w').close()\nclass L(nn.Linear): pass"
    )
    torch.save(resolve("named.py:L")(2, 2), "model.pt")
    del sys.modules["named"]
    (here / "imported").unlink()
    assert "--model named.py" in refused("model.pt")
    assert "named.L" in refused("model.pt", "--model", "train.py")
    assert not (here / "imported").exists()


def test_classes_that_the_users_code_imports_are_allowed(here):
    (here / "parts.py").write_text(
        "import dataclasses, enum\nfrom torch import nn\n"
        "class Mode(enum.Enum):\n    FAST = 1\n"
        "@dataclasses.dataclass\nclass Config:\n    mode: Mode\n"
        "class Part(nn.Linear): pass\n"
    )
    (here / "top.py").write_text(
        "import parts\ndef build():\n    model = parts.Part(3, 2)\n"
        "    model.config, model.kind = parts.Config(parts.Mode.FAST), parts.Part\n    return model\n"
    )
    torch.save(resolve("top.py:build")(), "model.pt")
    model = loaders.load(Source("model.pt", "top.py")).model
    assert model.config.mode.name == "FAST" and model.kind(4, 1).in_features == 4


def test_graph_formats_need_trust(project, refused):
    torch.jit.script(project.model).save("script.pt")
    torch.export.save(torch.export.export(project.model, (project.x,)), "program.pt2")
    assert "is TorchScript" in refused("script.pt") and "--trust" in refused("program.pt2")


def test_the_callers_allow_list_is_neither_used_nor_changed(here, refused):
    torch.save(Calls(pathlib.Path.touch, pathlib.Path("created")), "bad.pt")
    torch.save(nn.Linear(2, 2), "model.pt")
    with torch.serialization.safe_globals([pathlib.Path.touch, nn.Linear]):
        before = set(torch.serialization.get_safe_globals())
        assert "--trust" in refused("bad.pt")
        loaders.load(Source("model.pt"))
        assert set(torch.serialization.get_safe_globals()) == before
    assert not (here / "created").exists()
