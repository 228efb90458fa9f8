"""Two machines that never meet: record, --against and diff."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence.diagnosis.explain.lookalike import describe_batch
from tests.support import zoo
from tests.support.cases import CASES, answers
from tests.support.faults import FAULTY
from tests.support.ways import compared, record

WAYS = ["against", "diff", "light diff", "light against"]


@pytest.fixture
def transfer(tmp_path):
    return lambda way, *args, **job: compared(way, tmp_path, *args, **job)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", zoo.MODELS)
def test_healthy_traces_agree(transfer, name):
    result = transfer("diff", zoo.MODELS[name](), zoo.MODELS[name](), train=True)
    assert (answers(result), result.exit_status) == ([], 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["scaled by 1e-4", "input gradient", "hidden TF32", "NaN channel"])
def test_a_fault_in_the_cloud_is_found_from_its_trace(transfer, way, name):
    with CASES[name].fault():
        result = transfer(way, zoo.cnn(), zoo.cnn(), (FAULTY, "cpu"))
    assert answers(result) == CASES[name].answer
    assert result.findings[0].side == 0
    assert result.estimated == ("light" in way)


@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("name", ["tie", "chaos", "other code"])
def test_what_float64_cannot_see_is_found_too(transfer, way, name):
    case = CASES[name]
    with case.fault():
        assert answers(transfer(way, case.build(), case.build())) == case.answer


def test_one_machine_can_say_that_a_layer_is_wrong(tmp_path):
    with CASES["one wrong element"].fault():
        assert answers(record(tmp_path / "a.h5", *zoo.cnn(), FAULTY)) == CASES["one wrong element"].answer


def test_a_fault_on_both_machines_is_no_divergence(transfer):
    with CASES["scaled by 1e-4"].fault():
        result = transfer("diff", zoo.cnn(), zoo.cnn(), (FAULTY, FAULTY))
    assert result.verdict == "identical" and any("second.conv" in note for note in result.notes)


MISHAPS = {
    "not loaded": (lambda m: m.head.reset_parameters(), "head", "weights", "did not load"),
    "half": (lambda m: m.lstm.half().float(), "lstm", "weights", "went through float16"),
    "attribute": (lambda m: setattr(m, "scale", m.scale.flip(0)), "", "weights", "other places"),
    "scaled": (lambda m: m.embed.weight.data.mul_(8), "embed", "weights", "scaled by 8"),
    "one weight": (lambda m: m.head.weight.data[0, :1].add_(1e-3), "head", "weights", "close but not equal"),
    "argument": (
        lambda m: setattr(m.embed, "padding_idx", 3),
        "embed",
        "code",
        "padding_idx is None on side 0 and 3",
    ),
}


@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("name", MISHAPS)
def test_a_set_up_difference_is_the_only_finding(transfer, way, name):
    spoil, layer, cause, words = MISHAPS[name]
    laptop = zoo.bilstm()
    spoil(laptop[0])
    (finding,) = transfer(way, zoo.bilstm(), laptop).findings
    assert (finding.layer, finding.phase, finding.cause) == (layer, "setup", cause)
    assert words in finding.detail


def test_a_buffer_that_is_never_saved_is_hashed(transfer):
    def build(value):
        model, x = zoo.cnn()
        model.first.register_buffer("table", torch.tensor([value]), persistent=False)
        return model, x

    assert answers(transfer("against", build(1.0), build(2.0))) == [("first", "setup", "weights", None)]


def test_a_cast_that_was_asked_for_is_no_finding(transfer):
    for way in WAYS[:2]:
        for sides in (("cpu", "cpu+dtype=bfloat16"), ("cpu+dtype=bfloat16", "cpu")):
            assert answers(transfer(way, zoo.cnn(), zoo.cnn(), sides)) == []


def layers(*names):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(8, 16), "b": nn.GELU(), "c": nn.Linear(16, 4), "x": nn.ReLU()}
    return [parts[name[0]] for name in names], torch.randn(4, 8)


def named(*names):
    parts, x = layers(*names)
    return zoo.chain(**dict(zip(names, parts))), x


def numbered(*names):
    parts, x = layers(*names)
    return nn.Sequential(*parts), x


@pytest.mark.parametrize("way", WAYS[:2])
def test_extra_missing_and_renamed_layers_still_align(transfer, way):
    assert answers(transfer(way, named(*"abc"), named(*"abxc"))) == [("x", "setup", "code", None)]
    assert answers(transfer(way, named(*"abxc"), named(*"abc"))) == [("x", "setup", "code", None)]
    assert answers(transfer(way, numbered(*"abc"), numbered(*"abxc"))) == [("2", "setup", "code", None)]
    renamed = transfer(way, named(*"abc"), named("a", "b", "classifier"))
    assert (renamed.findings, renamed.coverage) == ([], 1.0)
    assert any("c as classifier" in note for note in renamed.notes)


CODE = {
    "approximation": lambda self, x: self.b(F.gelu(self.a(x), approximate="tanh")),
    "factor": lambda self, x: self.b(F.gelu(self.a(x))) * 1.0003,
    "order": lambda self, x: self.a(F.gelu(self.b(x))),
    "detach": lambda self, x: self.b(F.gelu(self.a(x)).detach()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CODE)
def test_other_code_between_layers_is_placed(transfer, way, name):
    def build(forward):
        torch.manual_seed(0)
        return zoo.Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), torch.randn(8, 16)

    result = transfer(way, build(lambda self, x: self.b(F.gelu(self.a(x)))), build(CODE[name]))
    assert [(finding.layer, finding.cause) for finding in result.findings] == [("", "code")]


def test_an_output_that_the_trace_lacks_gets_no_gradient(transfer):
    def build(extra):
        def forward(self, x):
            hidden = self.a(x).tanh()
            return {"scores": self.b(hidden), **({"hidden": hidden} if extra else {})}

        torch.manual_seed(0)
        return zoo.Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(2, 4)

    result = transfer("against", build(False), build(True))
    assert (result.findings, result.verdict) == ([], "inconclusive")


def test_against_sees_an_argument_that_is_no_tensor(tmp_path):
    model, x = zoo.Net(lambda self, x, heat: self.a(x) / heat, a=nn.Linear(4, 4)), torch.randn(2, 4)
    record(tmp_path / "a.h5", model, (x, 1.0))
    assert divergence.compare(model, (x, 2.0), against=tmp_path / "a.h5").findings[0].cause == "inputs"


def test_a_forgotten_eval_is_one_finding(tmp_path):
    record(tmp_path / "a.h5", *zoo.cnn())
    record(tmp_path / "b.h5", *zoo.cnn(), train=True)
    (finding,) = divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5").findings
    assert (finding.cause, finding.layers) == ("mode", ["first.norm", "second.norm"])


def test_against_checks_the_batch_only_if_one_is_given(tmp_path):
    model, x = zoo.cnn()
    record(tmp_path / "a.h5", model, x)
    assert "preprocessing" in [
        item.what for item in divergence.compare(model, against=tmp_path / "a.h5").unchecked
    ]
    assert divergence.compare(model, x, against=tmp_path / "a.h5").unchecked == []
    (finding,) = divergence.compare(model, x * 255, against=tmp_path / "a.h5").findings
    assert (finding.cause, finding.detail) == ("inputs", "inputs are scaled by 255")


def test_against_takes_mode_and_draws_from_the_trace(transfer):
    assert transfer("against", zoo.noisy(), zoo.noisy(), ("cpu", "cpu"), train=True).verdict == "identical"


RANDOM = np.random.default_rng(0)
IMAGES, IDS = RANDOM.random((2, 3, 8, 8), np.float32), RANDOM.integers(0, 20, (4, 30))


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (IDS, RANDOM.permutation(20)[IDS], "one-to-one relabelling"),
        (IDS, IDS + 1, "shifted by 1"),
        (IDS, IDS[::-1], "another order"),
        (IDS, RANDOM.integers(0, 20, (4, 30)), "of the values differ"),
        (IMAGES, IMAGES[:, ::-1], "channels are swapped"),
        (IMAGES, IMAGES / 255, "scaled by 1/255"),
        (IMAGES, IMAGES * 2 - 1, "normalisation differs"),
        (IMAGES, IMAGES * np.array([1, 2, 3]).reshape(3, 1, 1), "each channel"),
        (IMAGES, IMAGES.astype(np.float16).astype(np.float32), "went through float16"),
        (IMAGES, IMAGES.transpose(0, 2, 3, 1), "axes are in another order"),
        (IMAGES, IMAGES[..., ::-1], "axis 3 is reversed"),
    ],
)
def test_a_batch_difference_is_described(a, b, words):
    assert words in describe_batch(a, b)


def test_diff_needs_no_torch(here):
    with CASES["input gradient"].fault():
        record(here / "a.h5", *zoo.cnn())
        record(here / "b.h5", *zoo.cnn(), FAULTY)
    code = "import sys; sys.modules['torch'] = None; from divergence.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "diff", "a.h5", "b.h5", "--json", "-"], capture_output=True
    )
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["layer"]) == (1, "second.conv")


def test_a_pass_that_one_trace_lacks_is_never_agreement(tmp_path):
    record(tmp_path / "a.h5", *zoo.cnn())
    record(tmp_path / "b.h5", *zoo.cnn(), backward=False)
    assert divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5").exit_status == 2
