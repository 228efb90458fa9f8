"""Healthy models that look faulty, and faults that invite the wrong cause."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence.report import advice
from tests.support import zoo
from tests.support.cases import answers
from tests.support.faults import FAULTY, PAIR, changing, planted, scaled
from tests.support.ways import WAYS, compared


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def summing_in_float32(run, x, weight, bias, mean, variance, training, momentum, eps):
    """As on a GPU. The CPU's own kernel sums in float64."""
    before = mean.clone()
    result = run(x, weight, bias, mean, variance, training, momentum, eps)
    total = x.movedim(1, 0).flatten(1).numpy().cumsum(1, dtype="float32")[:, -1]
    mean.copy_(before * (1 - momentum) + momentum * torch.from_numpy(total) / (x.numel() // x.shape[1]))
    return result


@pytest.mark.parametrize("way", WAYS)
def test_a_running_mean_that_is_zero_in_truth_is_rounding(way, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 48, 1, bias=False), nn.BatchNorm2d(48)
    )
    with planted("native_batch_norm", summing_in_float32):
        assert answers(compared(way, tmp_path, (model, torch.randn(4, 3, 66, 66)), train=True)) == []


def test_a_running_mean_that_is_wrong_is_still_found():
    def other_momentum(run, *args):
        return run(*args[:6], args[6] * 1.001, args[7])

    with planted("native_batch_norm", other_momentum):
        result = divergence.compare(nn.BatchNorm1d(4), torch.randn(64, 4) + 1, devices=PAIR, train=True)
    assert "running_mean" in result.findings[0].tensor


@pytest.mark.parametrize("way", WAYS)
def test_a_clamp_that_changes_nothing_is_no_finding(way, tmp_path):
    model = zoo.around(lambda self, x: x.clamp(-6e4, 6e4) if x.dtype == torch.float16 else x)
    assert compared(way, tmp_path, model, sides=("cpu", "cpu+dtype=float16")).exit_status == 0


@pytest.mark.parametrize("way", WAYS[1:])
def test_weights_that_differ_in_the_last_bit_are_a_note_and_their_layers_are_checked(way, tmp_path):
    laptop = zoo.cnn()
    laptop[0].down.weight.data = laptop[0].down.weight.detach().nextafter(torch.tensor(1.0))
    result = compared(way, tmp_path, zoo.cnn(), laptop)
    assert result.exit_status == 0 and any("down.weight: the last bits" in note for note in result.notes)
    with planted("convolution", scaled(1.001), lambda x, weight, *_: weight.shape[:2] == (24, 16)):
        assert answers(compared(way, tmp_path, zoo.cnn(), laptop)) == [
            ("down", "forward", "kernel", "convolution")
        ]


def _signs(count):
    return torch.tensor([1.0, -1.0]).repeat(count)[:count]


def _other_eigenvectors(run, *args):
    values, vectors = run(*args)
    return values, vectors * _signs(vectors.shape[-1])


def _other_singular_vectors(run, *args):
    left, values, right = run(*args)
    signs = _signs(values.shape[-1])
    return left * signs, values, right * signs[:, None]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("op", "spoil", "vectors"),
    [
        ("_linalg_eigh", _other_eigenvectors, lambda h: torch.linalg.eigh(h.T @ h).eigenvectors),
        ("_linalg_svd", _other_singular_vectors, lambda h: torch.linalg.svd(h, full_matrices=False).Vh.T),
    ],
)
def test_the_sign_of_a_vector_is_a_tie_and_only_if_it_matters(op, spoil, vectors, way, tmp_path):
    def build(use):
        axes = zoo.Net(lambda self, h: use(h, vectors(h)))
        return zoo.chain(a=nn.Linear(10, 5), axes=axes, b=nn.Linear(5, 2)), torch.randn(40, 10)

    with planted(op, spoil):
        assert answers(compared(way, tmp_path, build(lambda h, v: h @ v))) == [("axes", "forward", "tie", op)]
        assert compared(way, tmp_path, build(lambda h, v: h @ v[:, 2:] @ v[:, 2:].T)).exit_status == 0


def detector(threshold):
    def keep(self, x):
        scores = F.linear(x, self.weight).flatten()
        return scores[scores > threshold(x)]

    keeper = zoo.Net(keep, weight=nn.Parameter(torch.randn(64, 64) / 8))
    return zoo.chain(a=nn.Linear(64, 64), keep=keeper, squash=nn.Sigmoid()), torch.randn(256, 64)


@pytest.mark.parametrize("way", WAYS)
def test_a_detector_that_keeps_a_few_more_boxes_is_a_tie(way, tmp_path):
    result = compared(way, tmp_path, detector(lambda x: 0), sides=("cpu", "cpu+autocast=bfloat16"))
    assert [found[:3] for found in answers(result)] == [("keep", "forward", "tie")]


def test_another_threshold_is_no_tie():
    model, x = detector(lambda x: 0 if torch.backends.mkldnn.enabled else 0.5)
    assert [found[::2] for found in answers(divergence.compare(model, x, devices=PAIR))] == [("keep", "code")]


def test_whole_numbers_are_never_called_amplified():
    model = zoo.chain(a=nn.Linear(64, 64), sign=zoo.Net(lambda self, x: (x * 100).long() % 2))
    result = divergence.compare(model, torch.randn(64, 64), devices="cpu,cpu+dtype=bfloat16", backward=False)
    assert [found[::2] for found in answers(result)] == [("sign", "tie")]


def test_a_chaotic_lstm_is_amplified():
    model = nn.LSTM(16, 64, batch_first=True)
    nn.init.normal_(model.weight_hh_l0, std=1.0)
    result = divergence.compare(model, 0.1 * torch.randn(2, 200, 16), devices=PAIR)
    assert [(f.cause, f.confirmed) for f in result.findings] == [("amplified", True)]


def test_positions_that_autocast_merges_are_precision():
    rotary = zoo.Net(lambda self, at: (at[:, None].float() @ torch.logspace(0, -4, 16)[None]).cos())
    model = zoo.chain(rotary=rotary, out=nn.Linear(16, 4))
    (finding,) = divergence.compare(
        model, torch.arange(4000, 4064), devices="cpu,cpu+autocast=bfloat16"
    ).findings
    assert (finding.layer, finding.cause, finding.op.name, finding.side) == ("rotary", "precision", "mm", 1)
    assert finding.fix.after < 0.01 < finding.fix.before
    assert divergence.compare(model, torch.arange(8), devices="cpu,cpu+autocast=bfloat16").exit_status == 0


def test_a_frequency_buffer_that_the_cast_rounds_is_named():
    def angles(self, at):
        return (at[:, None].float() * self.inv_freq.float()).cos().to(self.inv_freq.dtype)

    model = zoo.chain(rotary=zoo.Net(angles, inv_freq=torch.logspace(0, -2, 16)), out=nn.Linear(16, 4))
    (finding,) = divergence.compare(
        model, torch.arange(4000, 4064), devices="cpu,cpu+dtype=bfloat16"
    ).findings
    assert (finding.layer, finding.cause, finding.side) == ("rotary", "precision", 1)
    assert "rotary.inv_freq" in finding.detail


def _summing_in_bfloat16(run, x, dims, *rest):
    total = torch.zeros_like(run(x, dims, *rest))
    for column in x.unbind(-1):
        total += column
    return total


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_summing_in_bfloat16, "precision"),
        (scaled(0.5), "kernel"),
        (changing(lambda total: total.clamp(max=400)), "kernel"),
    ],
)
def test_a_narrow_accumulator_is_precision_and_a_wrong_sum_is_not(spoil, cause):
    with planted("sum.dim_IntList", spoil, active=lambda x: x.dtype == torch.bfloat16):
        result = divergence.compare(
            zoo.Net(lambda self, x: x.sum(-1)),
            torch.rand(32, 1024),
            devices="cpu,cpu+dtype=bfloat16",
            backward=False,
        )
    assert answers(result) == [("", "forward", cause, "sum")]


def on_the_default_cpu(x):
    """In every dtype, so float64 shares the fault."""
    return torch.backends.mkldnn.enabled


@pytest.mark.parametrize("op", ["softplus", "convolution"])
def test_a_fault_that_float64_shares_is_not_blamed_on_the_healthy_side(op):
    with planted(op, scaled(1.01), active=on_the_default_cpu):
        result = divergence.compare(*zoo.cnn(), devices=f"{FAULTY},cpu+onednn=on", backward=False)
        findings = result.findings + divergence.compare(*zoo.cnn(), devices=PAIR, backward=False).findings
    wrong = [1] * len(result.findings) + [0] * len(result.findings)
    assert findings and [(f.side, f.op.name, f.confirmed) for f in findings] == [
        (side, op, True) for side in wrong
    ]


def test_with_no_independent_reference_the_side_is_only_suspected():
    with planted("_adaptive_avg_pool3d", scaled(1.01)):
        result = divergence.compare(nn.AdaptiveAvgPool3d(2), torch.randn(2, 3, 5, 5, 5), devices=PAIR)
    (finding,) = result.findings
    assert (finding.cause, finding.confirmed) == ("kernel", False)
    remedy = advice.remedy(result, finding)
    assert "not confirmed" in remedy.advice + remedy.text


@pytest.mark.parametrize(
    ("persistent", "words"), [(True, "strict=True"), (False, "loading cannot restore it")]
)
def test_advice_on_weights_knows_what_a_checkpoint_holds(persistent, words, tmp_path):
    def build(values):
        model, x = zoo.around(lambda self, x: x * self.table)
        model.middle.register_buffer("table", values, persistent=persistent)
        return model, x

    result = compared("against", tmp_path, build(torch.ones(32)), build(torch.full((32,), 1e-30)))
    (finding,) = result.findings
    assert "uninitialised memory" in finding.detail and words in advice.remedy(result, finding).text


def test_an_input_output_error_is_not_blamed_on_the_batch():
    with pytest.raises(divergence.DivergenceError, match="could not read") as caught:
        divergence.compare(*zoo.around(lambda self, x: torch.load("no such file")), devices="cpu,cpu")
    assert "--shape" not in str(caught.value)


IN_BFLOAT16 = {"devices": "cpu,cpu+autocast=bfloat16", "allow": ["tie"]}


def test_a_threshold_that_the_dtype_rounds_is_still_a_tie():
    assert [f.cause for f in divergence.compare(*detector(lambda x: 0.6), **IN_BFLOAT16).findings] == ["tie"]


def test_a_layer_behind_a_tie_of_shapes_is_still_judged():
    with planted("sigmoid", scaled(1.1), active=lambda x: x.dtype == torch.bfloat16):
        result = divergence.compare(*detector(lambda x: 0), **IN_BFLOAT16)
    assert [found[::2] for found in answers(result)] == [("keep", "tie"), ("squash", "kernel")]


def test_a_tie_of_shapes_does_not_cover_other_values():
    model, x = detector(lambda x: 0)
    model.keep.register_forward_hook(lambda _, __, kept: kept * (2 if kept.dtype == torch.bfloat16 else 1))
    assert divergence.compare(model, x, **IN_BFLOAT16).exit_status == 1


def test_pooling_indices_that_point_at_other_values_are_no_tie():
    with planted("max_pool2d_with_indices", changing(torch.zeros_like, 1)):
        result = divergence.compare(
            nn.MaxPool2d(2, return_indices=True), torch.randn(2, 3, 8, 8), devices=PAIR
        )
    assert answers(result)[0] == ("", "forward", "kernel", "max_pool2d_with_indices")


def test_singular_vectors_that_flip_without_their_partners_are_a_fault():
    model = zoo.Net(lambda self, x: (lambda u, s, v: u * s @ v)(*torch.linalg.svd(x, full_matrices=False)))
    with planted("_linalg_svd", changing(lambda left: left * _signs(5), 0)):
        result = divergence.compare(model, torch.randn(9, 5), devices=PAIR, backward=False)
    assert answers(result) == [("", "forward", "kernel", "_linalg_svd")]


def test_other_code_in_a_chaotic_layer_is_not_amplified():
    def logistic(self, x):
        for _ in range(40):
            x = (3.9 if torch.backends.mkldnn.enabled else 3.8) * x * (1 - x)
        return x

    result = divergence.compare(zoo.Net(logistic), torch.rand(64), devices=PAIR, backward=False)
    assert [finding.cause for finding in result.findings] == ["code"]


def test_state_that_cannot_be_rewound_is_not_amplified():
    model = zoo.Net(lambda self, x: x * next(self.counter), counter=itertools.count(1))
    result = divergence.compare(model, torch.randn(64), devices="cpu,cpu")
    assert {finding.cause for finding in result.findings} == {"nondeterministic"}


def test_a_batch_that_overflows_in_the_cast_is_a_setup_finding():
    result = divergence.compare(nn.LayerNorm(4), torch.randn(2, 4) * 1e6, devices="cpu,cpu+dtype=float16")
    assert [(f.phase, f.cause, f.side) for f in result.findings] == [("setup", "overflow", 1)]
