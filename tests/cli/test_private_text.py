"""A command's secrets and folders reach no report and no stored text."""

import shlex
import sys

import h5py
import pytest
import torch

import divergence
from divergence import cli
from divergence.cli.output import command_line
from divergence.sides.layers import plain_arguments, public_arguments
from divergence.spec import Source

FOLDERS = ["acme files/merger", "Bob's (old), v2/[merger] ü", "lr=0.1/合併 merger"]
MODEL = """
import torch

class Gate(torch.nn.Module):
    def __init__(self, method, pin, root):
        super().__init__()
        self.auth_method, self.pin, self.root = method, pin, root

    def forward(self, x, table="extra/merger/x.npy"):
        if x.dtype == torch.float64:
            raise OSError(f"{self.auth_method} may not open {self.root}/table.npy")
        return x * len(self.auth_method)

def build(method="other", pin=1, root="."):
    return torch.nn.Sequential(torch.nn.Linear(3, 3), Gate(method, pin, root))
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def stored_text(path):
    texts = []
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: texts.append(item[0]) if name.endswith(("header", "result", "index")) else None
        )
    return b" ".join(texts).decode("unicode_escape")


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("'/home/al ice/m.pt' -o out/r.h5 -oout/r.h5", "m.pt -o r.h5 -or.h5"),
        (r"'--input=C:\Users\al\x.npy' --loss 'a=b/l.py:f'", "--input=x.npy --loss l.py:f"),
        ("--text 'my diary' --text=more --text --a=b", "--text ... --text=... --text ..."),
        (
            "--devices 'cpu+python=/a, b/py+threads=2,cpu+python=c++/py'",
            "--devices cpu+python=py+threads=2,cpu+python=py",
        ),
        (
            "--arg token=hf_1 --arg=name=ann --other-arg 'keys=[1,\"a\"]'",
            "--arg token=... --arg=name=... --other-arg keys=...",
        ),
        (
            "--arg pin=4821 --arg account=123456789012 --arg ann",
            "--arg pin=... --arg account=... --arg ...=...",
        ),
        ("--arg num_tokens=512 --arg act=gelu --arg 'size=(3, 0.5)' --arg bias=false", None),
        ("--layers /block/conv --pair a=/b/c package.module:build", None),
    ],
)
def test_the_stored_command(given, stored):
    assert command_line(shlex.split(given)) == f"divergence {stored or given}"


def test_a_model_id_stays_and_a_models_folder_goes(here):
    (here / "merger" / "bert").mkdir(parents=True)
    for model, stored in [("owner/bert", "owner/bert"), ("merger/bert", "..."), ("merger", "...")]:
        assert command_line([model], [model]) == f"divergence {stored}"


def test_a_value_that_was_left_out_must_be_filled_in(refused):
    assert "Fill it in" in refused("divergence.demo:build", "--arg", "token=...")


def test_only_common_choices_among_a_layers_texts_are_written_down():
    attributes = {"activation": "gelu", "contact": "ann", "api_key": "abc", "pin": 4821, "key_dim": 8}
    words = plain_arguments(attributes, (), {})
    assert words == {"activation": "'gelu'", "contact": "text 4991", "api_key": "text ba78", "key_dim": "8"}
    assert public_arguments({name: repr(value) for name, value in attributes.items()}) == words


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("folder", FOLDERS)
def test_nothing_private_is_stored_or_reported(here, capsys, folder, is_absolute):
    (here / folder).mkdir(parents=True)
    (here / folder / "net.py").write_text(MODEL)
    torch.save(torch.ones(2, 3), here / folder / "x.pt")
    folder = str(here / folder) if is_absolute else folder
    model = [f"{folder}/net.py:build", f"--input={folder}/x.pt", "--steps=1", "--targets", f"{folder}/x.pt"]
    secrets = ["--arg", "method=swordfish", "--arg=pin=48219", "--arg", f"root={folder}"]
    reports = [f"--{kind}={folder}/report.{kind}" for kind in ("json", "markdown", "html")]
    trace, result = f"{folder}/a.h5", f"{folder}/r.h5"
    assert cli.run(["record", *model, "-o", trace]) == 0
    assert cli.run(["record", *model, *secrets, "-o", f"{folder}/b.h5"]) == 0
    capsys.readouterr()
    assert cli.run(["compare", *model, *secrets, "--against", trace, "-o", result, *reports]) == 1
    (file,) = (line[4:] for line in capsys.readouterr().out.splitlines() if line.startswith("File"))
    texts = [path.read_text("utf-8") for path in (here / folder).glob("report.*")]
    texts += map(stored_text, [trace, f"{folder}/b.h5", result])
    for private in ("swordfish", "48219", "merger", "acme", "Bob", "lr=0.1", here.name):
        assert not any(private in text for text in texts), private
    assert len(texts) == 6 and all("net.py" in text for text in texts)
    assert cli.run(["report", *shlex.split(file)]) == 1


def test_the_python_interface_stores_no_secret_either(here):
    (here / "net.py").write_text(MODEL)
    model = Source("net.py:build", arguments=("method=swordfish", "root=acme files/merger"), shape=(2, 3))
    assert cli.run(["record", "net.py:build", "--shape=2,3", "-o", "a.h5"]) == 0
    result = divergence.compare(model, against="a.h5", output="r.h5")
    for text in (stored_text("r.h5"), str(result)):
        assert "auth_method is text" in text and "swordfish" not in text and "merger" not in text


def test_a_scripts_secret_options_stay_out_of_its_trace(here):
    (here / "net.py").write_text(MODEL + "import sys\nbuild(sys.argv[2])(torch.ones(2, 3))\n")
    assert cli.run(["run", "-o", "a.h5", "net.py", "--api-key", "swordfish"]) == 0
    assert "net.py ..." in stored_text("a.h5") and "swordfish" not in stored_text("a.h5")
