"""Nothing hides a fault by widening its limit: no huge value, no mask, no failed replay and no TF32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from tests.support import zoo
from tests.support.cases import answers, places
from tests.support.faults import PAIR, GradientTimes, faulty, planted, truncated_to_tf32, weight_is
from tests.support.ways import WAYS, compared

HUGE = {
    "sentinel": lambda y: y + 1e9 * torch.eye(16, 32),
    "mostly masked": lambda y: y.masked_fill(torch.arange(32) > 3, -1e9),
    "added mask": lambda y: y + 1e4 * (torch.arange(32) > 10),
    "mask of 1e4": lambda y: y.masked_fill(torch.arange(32) > 20, -1e4),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HUGE)
def test_huge_values_do_not_hide_the_rest(name, way, tmp_path):
    def build(error):
        return zoo.ending_in(lambda self, y: HUGE[name](y * (1 + error * faulty())))

    assert compared(way, tmp_path, build(0), backward=False).exit_status == 0
    assert places(compared(way, tmp_path, build(0.01), backward=False)) == [("last", "forward")]


def test_one_outlier_token_does_not_hide_the_others_in_bfloat16():
    x = torch.randn(1, 16, 256).bfloat16()
    x[0, 0, 7] = 3000
    model = zoo.Net(lambda self, x: torch.cat([x[:, :1], x[:, 1:] * (1 + 0.1 * faulty())], 1))
    (finding,) = divergence.compare(model, x, devices=PAIR, backward=False).findings
    assert finding.difference.rel < 0.01 and finding.difference.row == pytest.approx(0.1, rel=0.1)


def test_one_wrong_token_among_many_is_found_in_bfloat16():
    factors = torch.ones(512, 1).index_fill(0, torch.tensor(9), 1.1).bfloat16()
    model = zoo.Net(lambda self, x: x * factors if faulty() else x * 1)
    x = torch.randn(512, 64).clamp(-1, 1).bfloat16()
    (finding,) = divergence.compare(model, x, devices=PAIR, backward=False).findings
    assert "index 9 of dimension 0" in finding.pattern.text


@pytest.mark.parametrize("way", ["compare", "against", "diff"])
def test_half_a_percent_is_found_in_bfloat16(way, tmp_path):
    def forward(self, x):
        return (F.linear(x.float(), self.weight.float()) * (1 + 0.005 * faulty())).bfloat16()

    torch.manual_seed(0)
    model = zoo.Net(forward, weight=nn.Parameter(torch.randn(64, 64).bfloat16()))
    (finding,) = compared(way, tmp_path, (model, torch.randn(64, 64).bfloat16()), backward=False).findings
    assert finding.difference.lean == pytest.approx(0.005, rel=0.1)


def test_constants_that_are_rounded_may_lean():
    def forward(self, x):
        for _ in range(3):
            x = x * torch.ones_like(x[:1]).mul(1.0117)  # bfloat16 has 1.0078 and 1.0156
        return x

    torch.manual_seed(0)
    result = divergence.compare(zoo.Net(forward), torch.randn(64, 64), devices="cpu,cpu+dtype=bfloat16")
    assert result.verdict == "rounding" and result.outputs[0].difference.rel > 0.008


@pytest.mark.parametrize("way", WAYS)
def test_a_bfloat16_mask_does_not_give_a_float32_layer_its_limit(way, tmp_path):
    def forward(self, x, mask):
        return F.linear(x, self.weight) * (1 + 0.001 * faulty()) + ((1 - mask) * -1e4).float()

    model = zoo.Net(forward, weight=nn.Parameter(torch.randn(16, 16)))
    batch = torch.randn(8, 16), torch.ones(8, 16).bfloat16()
    assert places(compared(way, tmp_path, (model, batch))) == [("", "forward")]


@pytest.mark.parametrize("way", WAYS)
def test_autocast_that_nobody_asked_for_is_precision(way, tmp_path):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=faulty()):
            return self.second(self.first(x)).float()

    result = compared(way, tmp_path, zoo.around(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32)))
    found = [(f.layers, f.cause, f.side) for f in result.findings]
    assert found == [(["middle.first", "middle.second"], "precision", 1)]


def without_float64(factor):
    def forward(self, x):
        if x.dtype == torch.float64:
            raise NotImplementedError("no kernel for Double")
        y = F.gelu(x) + 3
        return GradientTimes.apply(
            (y - y.mean(-1, keepdim=True)), factor if x.dtype == torch.bfloat16 else 1.0
        )

    return zoo.around(forward)


def test_a_layer_with_no_float64_kernel_is_sized_on_its_own_side():
    devices = "cpu,cpu+dtype=bfloat16"
    healthy = divergence.compare(*without_float64(1.0), devices=devices)
    assert (healthy.verdict, healthy.coverage) == ("rounding", 1.0)
    assert places(divergence.compare(*without_float64(1.2), devices=devices)) == [("middle", "backward")]


def test_a_layer_that_cannot_be_run_again_gets_no_wider_limit():
    def forward(self, x):
        if not torch.is_grad_enabled() or self.whole_pass() is None:
            raise RuntimeError("only runs inside its model")
        return x * (1 + 5e-5 * faulty())

    marks = []
    model, x = zoo.around(forward, whole_pass=lambda: marks.pop() if marks else None)
    model.a.register_forward_hook(lambda *_: marks.append(True))
    result = divergence.compare(model, x, devices=PAIR)
    assert result.verdict == "inconclusive" and "could not be run again" in result.unchecked[0].reason


ENGINES = {
    "zeros": lambda y: y.index_fill(1, torch.arange(12), 0),
    "NaN": lambda y: y.index_fill(1, torch.tensor(3), torch.nan),
    "2% off": lambda y: y * 1.02,
}


@pytest.mark.parametrize("way", ["compare", "diff"])
@pytest.mark.parametrize("name", ENGINES)
def test_tf32_excuses_only_what_ten_bits_explain(name, way, tmp_path):
    def engine(run, x, weight, *rest):
        y = truncated_to_tf32(run, x, weight, *rest)
        return ENGINES[name](y) if weight_is(24, 16)(x, weight) else y

    def with_tf32(x):
        return x.dtype == torch.float32 and torch.backends.mkldnn.conv.fp32_precision == "tf32"

    with planted("convolution", engine, active=with_tf32):
        result = compared(
            way, tmp_path, zoo.cnn(), sides=("cpu", "cpu+tf32=on"), allow=["precision"], backward=False
        )
    assert [found[::2] for found in answers(result)] == [("stem", "precision"), ("down", "kernel")]
    assert result.exit_status == 1


def test_the_report_says_where_a_fault_could_hide(tmp_path):
    notes = " ".join(divergence.compare(*zoo.attention(), devices="cpu,cpu+dtype=bfloat16").notes)
    assert "In bfloat16, a layer that is off by under 1.6%" in notes
    notes = " ".join(divergence.compare(*zoo.cancelling(), devices="cpu,cpu+dtype=float64").notes)
    assert "so large in some results of" in notes and "spread" in notes
    light = compared("light diff", tmp_path, zoo.cnn(), sides=("cpu", "cpu+dtype=float64"))
    assert any("few wrong elements" in note for note in light.notes)


@pytest.mark.parametrize("way", WAYS)
def test_a_round_trip_through_bfloat16_on_one_side_is_precision(way, tmp_path):
    result = compared(way, tmp_path, zoo.around(lambda self, x: x.bfloat16().float() if faulty() else x))
    assert [found[:3] for found in answers(result)] == [("middle", "forward", "precision")]


def test_a_small_mask_on_most_elements_hides_nothing_in_bfloat16():
    def build(error):
        return zoo.ending_in(lambda self, y: y * (1 + error * faulty()) - 1000 * (torch.arange(32) > 10))

    devices = f"{PAIR}+dtype=bfloat16"
    assert divergence.compare(*build(0), devices=devices).exit_status == 0
    assert places(divergence.compare(*build(0.2), devices=devices, backward=False)) == [("last", "forward")]
