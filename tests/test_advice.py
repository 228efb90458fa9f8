"""What a message suggests exists, and following it changes the outcome."""

import ast
import copy
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer
from torch import nn

import divergence
from divergence import cli, spec
from divergence.cli.app import app
from divergence.fixes import Fix
from divergence.report import advice, json_report
from divergence.sides.torch.capture import counting
from tests.conftest import ROOT, needs
from tests.support import advised, faults, language, zoo
from tests.support.ways import WAYS, compared

pytestmark = pytest.mark.filterwarnings("ignore")
M, GPT2, SAME = "tests.support.advised", "tests.support.language:gpt2", "--devices cpu,cpu"
SCRIPT = """
import sys, torch
from tests.support import advised, faults
model, x = advised.mlp()
with torch.no_grad():
    for step in range(3):
        torch.backends.mkldnn.enabled = step < 2 or len(sys.argv) < 2
        with faults.planted("tanh", faults.scaled(1.5)):
            model(x + step)
"""

# What is done first, the command that gives the message, what that suggests, and the command that follows it.
SUGGESTIONS = [
    ([], f"compare {M}:without_layers {SAME}", "--shape", "{} --shape 2,7"),
    ([], f"compare {M}:lazy {SAME}", "--input", "{} --input x.pt"),
    ([], f"compare {M}:needing_rows --train {SAME}", "--input", "{} --input eleven.pt"),
    ([], f"compare {M}:only_in_inference {SAME}", "--no-backward", "{} --no-backward"),
    ([], f"compare {M}:stepping {SAME}", "--method: training_step", "{} --method training_step"),
    ([], f"compare weights.pt {SAME}", "--model", f"{{}} --model {M}:architecture"),
    ([], f"compare wide.pt --model {M}:architecture {SAME}", "--arg", "{} --arg width=9"),
    ([], f"compare scripted.pt {SAME}", "--trust", "{} --trust"),
    ([], f"compare {M}:mlp --device cpu", "--devices", f"compare {M}:mlp {SAME}"),
    ([], f"compare {M}:mlp --devices cpu,cpu+batch=5", "--shape", "{} --shape 7,4"),
    ([], f"compare {M}:mlp --layers c {SAME}", "--layers", f"compare {M}:mlp --layers a {SAME}"),
    (
        [],
        f"compare {M}:mlp --steps 2 --no-backward {SAME}",
        "Drop --no-backward or --steps",
        f"compare {M}:mlp {SAME}",
    ),
    (
        [],
        f"compare {M}:mlp --steps 2 --optimizer sgd+momentum=a {SAME}",
        "--optimizer",
        f"compare {M}:mlp --steps 2 --optimizer sgd+momentum=0.9 {SAME}",
    ),
    ([], f"compare {M}:mlp --exact --rtol 1 {SAME}", "--exact", f"compare {M}:mlp --exact {SAME}"),
    ([], f"compare {M}:mlp --pair a=first {SAME}", "--pair", f"{{}} {M}:renamed"),
    (
        [],
        f"compare {M}:mlp --text a {SAME}",
        "--text, --image and --audio",
        f"compare {M}:mlp --input x.pt {SAME}",
    ),
    ([], f"compare {M}:mlp --import a/b {SAME}", "--import", f"compare {M}:mlp --import json {SAME}"),
    ([], f"repeat {M}:mlp --runs 1", "--runs 2", f"repeat {M}:mlp --runs 2"),
    ([], f"compare {GPT2} --devices cpu,cpu+cache=off", "--generate N", "{} --generate 2"),
    (
        [],
        f"compare {GPT2} --generate 2 --train {SAME}",
        "Drop --train",
        f"compare {GPT2} --generate 2 {SAME}",
    ),
    (
        [],
        f"compare {M}:under_a_stray_autocast --devices {faults.PAIR}",
        "--allow precision",
        "{} --allow precision",
    ),
    ([], f"compare {M}:tied --devices {faults.PAIR}", "--allow tie", "{} --allow tie"),
    (
        [],
        f"compare {M}:mlp --devices cpu,cpu+tf32=emulate",
        "tf32=off",
        f"compare {M}:mlp --devices cpu,cpu+tf32=off",
    ),
    ([f"record {M}:mlp -o a.h5"], f"compare a.h5 {SAME}", "--against", f"compare {M}:mlp --against a.h5"),
    ([f"record {M}:mlp -o a.h5"], "report a.h5", "divergence diff", "diff a.h5 a.h5"),
    ([f"record {M}:mlp -o a.h5"], f"compare {M}:mlp --against a.h5", "pass --input", "{} --input x.pt"),
    (
        [f"record {M}:mlp --steps 2 --loss {M}:own_loss -o a.h5"],
        f"compare {M}:mlp --against a.h5",
        "--loss",
        f"{{}} --steps 2 --loss {M}:own_loss",
    ),
    (
        [f"record {M}:mlp --depth 0 -o a.h5", f"record {M}:mlp -o b.h5", f"record {M}:mlp --depth 0 -o c.h5"],
        "diff a.h5 b.h5",
        "--depth",
        "diff a.h5 c.h5",
    ),
    (
        [],
        "run --module Other --step 1 -o a.h5 script.py",
        "Check --module and --step",
        "run -o a.h5 script.py",
    ),
    ([], "run --wrong script.py", "divergence run --help", "run --help"),
]
# These change what is shown or written, and the tests of the reports, of repro and of Keras follow them.
FOLLOWED_ELSEWHERE = {"--all", "--html", "--markdown", "--with-data", "--light", "--targets", "--device"}


def messages():
    """Every string of the package that has words in it, less the docstrings and the help of the options."""
    for path in (ROOT / "divergence").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree) if path.name != "options.py" and "fixes" not in path.parts else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                yield from [node.value] if " " in node.value else []


def test_every_command_option_and_setting_in_a_message_exists_and_is_followed():
    commands = typer.main.get_command(app).commands
    options = {name for command in commands.values() for each in command.params for name in each.opts}
    text = "\n".join(messages()).replace("--nproc-per-node", "").replace("--xla", "")  # torchrun's, XLA's
    named = set(re.findall(r"(?<![\w=-])--[a-z][a-z-]*", text))
    assert len(named) > 25 and named <= options | {"--help"}
    assert set(re.findall(r"(?:`|: |^)divergence ([a-z]+) ", text, re.M)) - {"itself"} <= set(commands)
    for name, value in re.findall(r"(?<![\w.])([a-z0-9]+)=(?!torch)([a-z_0-9]+)", text):
        assert name not in spec.CHOICES or spec.SideSpec.parse(f"cpu+{name}={value}").get(name) == value
    followed = {option for _, _, advice, _ in SUGGESTIONS for option in re.findall(r"--[a-z-]+", advice)}
    assert named - followed - FOLLOWED_ELSEWHERE == {"--full-step"}  # which has its own test below


@pytest.fixture
def outcome(here, capfd):
    model, x = advised.mlp()
    files = {"x": x + 1, "eleven": torch.randn(11, 4), "weights": model.state_dict()}
    for name, value in (files | {"wide": advised.architecture(9).state_dict()}).items():
        torch.save(value, f"{name}.pt")
    torch.jit.script(model).save("scripted.pt")
    Path("script.py").write_text(SCRIPT)

    def run(command):
        status = cli.run(shlex.split(command))
        return status, " ".join("".join(capfd.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("before", "command", "advice", "then"), SUGGESTIONS, ids=[s[2] for s in SUGGESTIONS]
)
def test_following_a_suggestion_changes_the_outcome(outcome, before, command, advice, then):
    assert [outcome(each)[0] for each in before] == [0] * len(before)
    status, said = outcome(command)
    assert advice in said
    new_status, newly_said = outcome(then.format(command))
    assert new_status != status and new_status < 2, newly_said


def test_the_suggested_full_step_names_the_layer(outcome):
    outcome("run --steps 1 -o a.h5 script.py")
    outcome("run --steps 1 -o b.h5 script.py faulty")
    status, said = outcome("diff a.h5 b.h5")
    assert status == 2 and "--full-step 2" in said
    outcome("run --full-step 2 --steps 1 -o a2.h5 script.py")
    outcome("run --full-step 2 --steps 1 -o b2.h5 script.py faulty")
    status, said = outcome("diff a2.h5 b2.h5")
    assert status == 1 and said.count("DIVERGED act") == 1 and "--full-step" not in said.partition("Next")[2]


def test_a_default_is_never_suggested(outcome):
    Path("empty.py").write_text("import torch")
    status, said = outcome("run -o a.h5 empty.py")
    assert status == 2 and "--step" not in said and "--module" not in said


def test_a_script_with_too_many_calls_goes_on_and_both_suggestions_record_it(here, monkeypatch):
    monkeypatch.setattr(counting, "MOST_CALLS_OF_A_SCRIPT", 10)
    model = zoo.Net(lambda self, x: [x := self.a(x) for _ in range(20)][-1], a=nn.Linear(4, 4))
    x = torch.ones(1, 4)

    def diffed(**options):
        with divergence.record("a.h5", **options):
            for _ in range(3):
                (y := model(x)).sum().backward()
        assert y.equal(model(x))
        return divergence.diff("a.h5", "a.h5")

    result = diffed()
    assert (result.exit_status, result.calls) == (2, 1)
    assert any("--depth N" in item.reason and "--steps N" in item.reason for item in result.unchecked)
    assert diffed(depth=0).exit_status == diffed(steps=3).exit_status == 0


def remedy(result, position=0):
    found = json.loads(json_report.render(result))["findings"][position]["remedy"]
    return f"{found['text']} {found['advice']}", found["python"]


@pytest.mark.parametrize(("after", "is_offered"), [(1.0, False), (0.9, False), (0.6, True), (1e-7, True)])
def test_a_cure_of_one_layer_is_offered_only_if_the_results_get_better(after, is_offered):
    with faults.planted("addmm", faults.scaled(1.01)):
        result = divergence.compare(*advised.mlp(), devices=faults.PAIR)
    finding = result.findings[0]
    assert any(tried.fixed and tried.switch == "onednn=on" for tried in finding.experiments)
    finding.fix = Fix("onednn=on", 1, before=0.91, after=after)
    told = advice.remedy(result, finding)
    assert bool(told.lines) == bool(told.switch) == is_offered and "cures" not in told.text


@pytest.mark.parametrize("way", WAYS)
def test_a_stray_autocast_is_named_and_float32_is_not_advised(tmp_path, way):
    result = compared(way, tmp_path, advised.under_a_stray_autocast())
    text, lines = remedy(result)
    assert (result.findings[0].reason, result.findings[0].side, lines) == ("autocast", 1, [])
    assert "Remove the autocast" in text and "float32" not in text and "wider" not in text


@pytest.mark.parametrize("is_saved", [(False, False), (False, True), (True, False)])
def test_strict_loading_is_not_advised_for_a_buffer_that_is_not_saved(tmp_path, is_saved):
    def build(side):
        model, x = zoo.around(lambda self, x: x * self.scale)
        model.middle.register_buffer("scale", torch.rand(32) - side, persistent=is_saved[side])
        return model, x

    text, _ = remedy(compared("diff", tmp_path, build(0), build(1), ("cpu", "cpu")))
    assert "strict" not in text and "No state_dict holds" in text


@pytest.mark.parametrize(("change", "says_strict"), [(torch.randn_like, True), (lambda w: w.half(), False)])
def test_strict_loading_is_advised_only_for_weights_that_look_unloaded(tmp_path, change, says_strict):
    model, x = advised.mlp()
    other = copy.deepcopy(model)
    other.a.weight.data.copy_(change(other.a.weight.data))
    text, _ = remedy(compared("diff", tmp_path, (model, x), (other, x), ("cpu", "cpu")))
    assert ("strict=True" in text) == says_strict


@pytest.mark.parametrize("is_given_it", [False, True])
def test_a_mask_is_advised_only_for_a_layer_that_has_none(is_given_it):
    def forward(self, input_ids, attention_mask):
        return self.pool(self.table(input_ids), *[attention_mask] * is_given_it)

    model = zoo.Net(forward, table=nn.Embedding(120, 8), pool=zoo.Net(lambda self, x, mask=None: x.mean(1)))
    result = divergence.compare(model, language.prompts(), devices="cpu,cpu+batch=1")
    assert (result.findings[0].layer, result.findings[0].depends_on) == ("pool", "padding")
    assert ("Give this layer the mask" in remedy(result)[0]) != is_given_it


def test_an_onnx_file_is_not_told_to_call_eval(here):
    needs("onnxruntime")
    model = zoo.Net(lambda self, x: self.a(x - x.mean(0)), a=nn.Linear(4, 2)).eval()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(model, (torch.randn(4, 4),), "model.onnx", dynamo=False, **axes)
    text, _ = remedy(divergence.compare("model.onnx", devices="cpu,cpu+batch=1"))
    assert "Export" in text and "model.eval()" not in text


@pytest.mark.parametrize("kinds", [{nn.Linear}, {nn.Linear, nn.LSTM}])
def test_the_lines_that_spare_one_layer_quantise_all_the_others_as_before(kinds):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(16, 16), "lstm": nn.LSTM(16, 16), "b": nn.Linear(16, 16)}
    model = zoo.Net(lambda self, x: self.b(self.lstm(self.a(x))[0]), **parts).eval()
    model.b.weight.data[0, 0] = 8
    quantised = torch.ao.quantization.quantize_dynamic(model, kinds)
    text, lines = remedy(divergence.compare(model, torch.randn(6, 4, 16), other=quantised))
    exec("\n".join(lines), names := {"torch": torch, "model": model})
    assert "float model" in text and names["keep"] == {"b"}
    assert [type(names["model"].get_submodule(name)) for name in parts] == [
        type(quantised.a),
        type(quantised.lstm),
        nn.Linear,
    ]


@pytest.mark.parametrize("way", ["compare", "against"])
def test_an_overlap_is_named_and_reproduced(here, way):
    if way == "compare":
        result = divergence.compare(*advised.delayed(), devices=faults.PAIR, output="r.h5")
    else:
        assert cli.run(["record", f"{M}:delayed", "-o", "a.h5"]) == 0
        result = divergence.compare(advised.delayed()[0], against="a.h5", device=faults.FAULTY, output="r.h5")
    found = result.findings[0]
    assert (found.layer, found.reason, found.side, found.experiments) == ("delay", "overlap", 1, [])
    assert ".clone()" in remedy(result)[0]
    assert cli.run(["repro", "r.h5"]) == 0 and "it overlaps" in Path("repro/repro.py").read_text()
