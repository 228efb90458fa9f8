"""One model, saved in every way, must give the same bits, the same verdict and the same layer."""

import argparse
import pathlib
import pickle
import re
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from divergence.sides.loading.code import resolve
from divergence.sides.torch import loaders
from divergence.spec import Source
from tests.support import faults

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FILE = "modèle v1+final.bin"  # the suffix says nothing


def prefixed(project, prefix):
    return {prefix + key: value for key, value in project.model.state_dict().items()}


def export(model, *args):
    with open(FILE, "wb") as file:
        torch.export.save(torch.export.export(model, args), file)


def as_if_saved_on_cuda():
    def retag(name, data):
        if name.endswith(".json"):
            return data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
        if name.endswith(".py"):
            return data.replace(b'torch.device("cpu")', b'torch.device("cuda:0")')
        if name.endswith(".pt"):
            pathlib.Path("inner").write_bytes(data)
            rewrite("inner")
            return pathlib.Path("inner").read_bytes()
        return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0") if name.endswith(".pkl") else data

    def rewrite(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: retag(name, archive.read(name)) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    rewrite(FILE)
    assert b"cuda" in pathlib.Path(FILE).read_bytes()


def checkpoint(p):
    optimizer = torch.optim.Adam(p.model.parameters())
    extras = {
        "best": np.float64(0.9),
        "curve": np.arange(3.0),
        "args": argparse.Namespace(out=pathlib.Path("a")),
    }
    torch.save({"epoch": 3, "optimizer": optimizer.state_dict(), "net": p.model.state_dict(), **extras}, FILE)


CODE, CLASS, TRUST = {"code": "train.py"}, {"code": "train.py:Net"}, {"trust": True}
FORMATS = {
    "whole": (lambda p: p.save_whole(p.model, FILE), CODE),
    "whole, trusted": (lambda p: p.save_whole(p.model, FILE), {**CODE, **TRUST}),
    "whole, in a checkpoint": (lambda p: p.save_whole({"model": p.model, "epoch": 1}, FILE), CODE),
    "whole, protocol 4": (lambda p: p.save_whole(p.model, FILE, pickle_protocol=4), {**CODE, **TRUST}),
    "whole, legacy": (
        lambda p: p.save_whole(p.model, FILE, _use_new_zipfile_serialization=False),
        {**CODE, **TRUST},
    ),
    "DataParallel": (lambda p: p.save_whole(nn.DataParallel(p.model).cpu(), FILE), CODE),
    "plain pickle": (lambda p: pathlib.Path(FILE).write_bytes(pickle.dumps(p.model)), {**CODE, **TRUST}),
    "state_dict": (lambda p: torch.save(p.model.state_dict(), FILE), CLASS),
    "state_dict, class not named": (lambda p: torch.save(p.model.state_dict(), FILE), CODE),
    "legacy": (lambda p: torch.save(p.model.state_dict(), FILE, _use_new_zipfile_serialization=False), CLASS),
    "checkpoint": (checkpoint, CLASS),
    "Lightning": (
        lambda p: torch.save({"state_dict": prefixed(p, "model."), "hyper_parameters": {"lr": 1.0}}, FILE),
        CLASS,
    ),
    "module.": (lambda p: torch.save(prefixed(p, "module."), FILE), CLASS),
    "_orig_mod.module.": (lambda p: torch.save(prefixed(p, "_orig_mod.module."), FILE), CLASS),
    "safetensors": (
        lambda p: safetensors.torch.save_file(p.model.state_dict(), FILE, {"format": "pt"}),
        CLASS,
    ),
    "scripted": (lambda p: torch.jit.script(p.model).save(FILE), TRUST),
    "traced": (lambda p: torch.jit.trace(p.model, p.x).save(FILE), TRUST),
    "exported": (lambda p: export(p.model, p.x), TRUST),
}
ON_CUDA = ["whole", "state_dict", "scripted", "traced", "exported"]


@pytest.mark.parametrize(("name", "cuda"), [*((n, False) for n in FORMATS), *((n, True) for n in ON_CUDA)])
def test_every_format_gives_the_same_answer(project, verdict, name, cuda):
    save, options = FORMATS[name]
    save(project)
    if cuda:
        as_if_saved_on_cuda()
    subject = loaders.load(Source(FILE, input="x.pt", **options))
    assert torch.equal(subject.model.eval()(project.x), project.model(project.x))
    assert set(subject.layers) == set(dict(project.model.named_modules()))

    words = ["--model", options["code"]] if "code" in options else []
    words += ["--trust"] * ("trust" in options)
    with faults.planted("convolution", faults.scaled(1.001), faults.weight_is(6, 4)):
        status, report = verdict("compare", FILE, *words, "--input", "x.pt", "--devices", faults.PAIR)
    found = [(f["layer"], f["pass"], f["op"], f["cause"], f["side"]) for f in report["findings"]]
    assert (status, found) == (1, [("blocks.0.conv", "forward", "convolution", "kernel", 1)])
    assert report["coverage"] == 1


def test_torchs_own_layers_need_no_flags(here, verdict):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    torch.save(nn.Sequential(nn.Embedding(20, 8), layer, nn.utils.spectral_norm(nn.Linear(8, 2))), "model.pt")
    status, report = verdict("compare", "model.pt", "--devices", "cpu,cpu")
    assert (status, report["verdict"]) == (0, "identical")


def test_arguments_come_from_the_command_or_from_lightning(project):
    state = project.Net(width=9).state_dict()
    torch.save(state, "a.pt")
    torch.save({"state_dict": state, "hyper_parameters": {"width": 9, "lr": 0.1}}, "b.ckpt")
    given = loaders.load(Source("a.pt", "train.py:Net", ("width=9",)))
    saved = loaders.load(Source("b.ckpt", "train.py:Net"))
    assert given.model.head.in_features == saved.model.head.in_features == 9
    assert saved.notes == ["The constructor got width from the checkpoint."]


def test_keys_that_do_not_fit_are_all_named(project, refused):
    state = project.model.state_dict()
    state["extra.weight"], state["head.weight"] = state.pop("stem.bias"), torch.zeros(7, 6)
    torch.save(state, "w.pt")
    message = refused("w.pt", "--model", "train.py:Net")
    assert "Missing from the file: stem.bias\n" in message and "Not in the model: extra.weight\n" in message
    assert "head.weight is (7, 6) in the file and (5, 6) in the model" in message


def test_every_liberty_with_weights_is_noted(project):
    half = {key: t.half() if t.is_floating_point() else t for key, t in prefixed(project, "model.").items()}
    torch.save({"state_dict": {**half, "loss.weight": torch.ones(5)}, "ema": prefixed(project, "")}, "w.pt")
    subject = loaders.load(Source("w.pt", "train.py:Net"))
    assert torch.equal(subject.model.head.weight, project.model.head.weight.half().float())
    assert re.search("ema.*model.stem.weight is stem.weight.*loss.weight.*float16", " ".join(subject.notes))


def test_safetensors_may_leave_out_a_tied_weight(here):
    (here / "tied.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))\n"
        "    model[1].weight = model[0].weight\n"
        "    return model.bfloat16()\n"
    )
    model = resolve("tied.py:build")()
    safetensors.torch.save_model(model, "w.safetensors")
    loaded = loaders.load(Source("w.safetensors", "tied.py")).model
    assert loaded[1].weight is loaded[0].weight and torch.equal(loaded[0].weight, model[0].weight)


def test_a_file_without_its_code_shows_the_command(project, refused):
    torch.save(project.model.state_dict(), "w.pt")
    project.save_whole(project.model, "whole.pt")
    assert "divergence compare w.pt --model model.py:Net" in refused("w.pt")
    assert re.search(r"(?s)__main__\.Net.*--model train\.py", refused("whole.pt"))
    assert "--model train.py" in refused("whole.pt", "--trust")
    assert "pass it with --input" in refused("x.pt")


def test_descriptions_name_no_folder(project, here):
    torch.save(project.model.state_dict(), "w.pt")
    subject = loaders.load(Source(str(here / "w.pt"), f"{here}/train.py:Net", input=str(here / "x.pt")))
    assert (subject.description, subject.batch_description) == (
        "w.pt in train.py:Net",
        "4x3x8x8 float32, from x.pt",
    )
