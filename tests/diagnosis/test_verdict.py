"""Quiet on a healthy model, exact on a broken one."""

import itertools
import random

import pytest
import torch
from torch import nn

import divergence
from tests.support import cases, zoo
from tests.support.cases import CASES, answers
from tests.support.faults import FAULTY, PAIR, faulty, planted, scaled, truncated_to_tf32, weight_is

HEALTHY = {
    "other kernels": ("cpu,cpu+onednn=off+sdpa=math", {}),
    "training": ("cpu+onednn=off,cpu+layout=channels_last", {"train": True}),
    "bfloat16": ("cpu,cpu+dtype=bfloat16", {}),
    "float64": ("cpu+dtype=float64,cpu", {"train": True}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "pair"), list(itertools.product(zoo.MODELS, HEALTHY)))
def test_healthy_models_agree(name, pair):
    devices, options = HEALTHY[pair]
    result = divergence.compare(*zoo.MODELS[name](), devices=devices, **options)
    # That variance really is lost in bfloat16, and no kernel is to blame.
    lost = (name, pair) == ("cancelling", "bfloat16")
    assert answers(result) == ([("spread", "forward", "amplified", None)] if lost else [])
    assert (result.exit_status, result.coverage) == (lost, 1.0)
    assert not [note for note in result.notes if "Recording the layers" in note]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_side_is_identical_to_itself_even_with_dropout(name):
    assert (
        divergence.compare(*zoo.MODELS[name](), devices="cpu+threads=1,cpu+threads=1", train=True).verdict
        == "identical"
    )


@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_placed_and_explained(name):
    case = CASES[name]
    with case.fault():
        result = divergence.compare(*case.build(), devices=case.devices)
    assert answers(result) == case.answer
    assert (result.verdict, result.findings[0].side) == ("diverged", case.side)


def test_a_sum_that_cancels_may_be_added_in_any_order():
    with planted("sum.dim_IntList", lambda run, x, dims, *rest: run(x.flip(dims), dims, *rest)):
        result = divergence.compare(*zoo.attention(), devices=PAIR)
    (row,) = [row for row in result.rows if (row.layer, row.phase) == ("k", "backward")]
    assert row.own > 0.01 and result.verdict == "rounding"


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e9])
def test_a_fully_masked_row_does_not_hide_a_fault_in_attention(lowest):
    def forward(self, x, mask):
        return torch.softmax(self.q(x) @ x.mT + mask, -1) @ x

    model, mask = (
        zoo.Net(forward, q=nn.Linear(8, 8)),
        torch.zeros(6, 6).index_fill(0, torch.tensor(2), lowest),
    )
    with planted("_softmax_backward_data", scaled(1.01)):
        result = divergence.compare(model, (torch.randn(2, 6, 8), mask), devices=PAIR)
    assert answers(result) == [("", "backward", "kernel", "_softmax_backward_data")]
    assert result.findings[0].limit.rel < 1e-3


def test_the_right_call_of_a_shared_module_is_named():
    model = zoo.Net(lambda self, x: self.act(self.act(x)[:, :3]), act=nn.Tanh())
    with planted("tanh", scaled(0.999), lambda x: x.shape[-1] == 3):
        (finding,) = divergence.compare(model, torch.randn(4, 8), devices=PAIR).findings
    assert (finding.layer, finding.call) == ("act", 1)


def test_independent_faults_come_in_the_order_in_which_they_ran():
    def forward(self, x):
        early = x.sin()  # crosses no boundary until the end
        return self.b(self.a(x)) + early

    model = zoo.Net(forward, a=nn.Conv1d(4, 6, 1), b=nn.Conv1d(6, 4, 1))
    with (
        planted("sin", scaled(1.01)),
        planted("convolution", scaled(1.001), weight_is(4, 6)),
        planted("convolution_backward", scaled(1.001, 1)),
    ):
        result = divergence.compare(model, torch.randn(2, 4, 5), devices=PAIR)
    assert [found[:2] for found in answers(result)] == [
        ("", "forward"),
        ("b", "forward"),
        ("b", "backward"),
        ("a", "backward"),
    ]


def test_a_finding_carries_its_evidence():
    with CASES["one wrong element"].fault():
        (finding,) = divergence.compare(*zoo.cnn(), devices=PAIR).findings
    assert finding.confirmed
    assert finding.pattern.text == "one element, at [2, 7, 3, 5]"
    assert finding.errors[0] < 1e-6 < finding.errors[1]
    assert finding.source.startswith("zoo.py:") and "self.down(" in finding.source
    assert [operand.shape for operand in finding.op.operands] == [(4, 16, 16, 16), (24, 16, 3, 3), (24,)]
    assert "onednn=on" in [experiment.switch for experiment in finding.experiments if experiment.fixed]
    assert finding.cost.after < finding.cost.before / 5


def test_tf32_alone_is_one_folded_finding_that_can_be_allowed():
    result = divergence.compare(*zoo.cnn(), devices="cpu,cpu+tf32=emulate", allow=["precision"])
    (finding,) = result.findings
    assert (finding.layer, finding.cause, finding.side, finding.setting) == ("stem", "precision", 1, "tf32")
    assert finding.layers == ["stem", "first.conv", "down", "second.conv", "mix", "head"]
    assert "emulated" in finding.detail
    assert (result.verdict, result.exit_status) == ("diverged", 0)


def test_tf32_emulation_reaches_recurrent_layers_on_either_side():
    (finding,) = divergence.compare(*zoo.bilstm(), devices="cpu+tf32=emulate,cpu").findings
    assert (finding.layer, finding.cause, finding.side) == ("lstm", "precision", 0)


def test_a_fault_smaller_than_tf32_shows_beneath_it():
    with CASES["scaled by 1e-4"].fault():
        result = divergence.compare(*zoo.cnn(), devices=f"cpu,{FAULTY}+tf32=emulate", allow=["precision"])
    assert [found[::2] for found in answers(result)] == [("stem", "precision"), ("second.conv", "kernel")]
    assert result.findings[1].difference.rel == pytest.approx(1e-4, rel=0.05)
    assert result.exit_status == 1


def test_costs_tell_harmless_tf32_from_the_real_fault():
    with planted("convolution", truncated_to_tf32), planted("softplus", scaled(1.05)):
        tf32, fault = divergence.compare(*zoo.cnn(), devices=PAIR).findings
    assert tf32.cost.after > 0.9 * tf32.cost.before
    assert fault.cost.after < 0.02 * fault.cost.before


def test_a_flaky_op_is_not_called_a_wrong_one():
    def flaky(run, *args):
        return run(*args) * (1 + random.SystemRandom().uniform(0.001, 0.01))

    with planted("convolution", flaky, weight_is(24, 16)):
        result = divergence.compare(*zoo.cnn(), devices=PAIR)
    assert answers(result) == [("down", "forward", "nondeterministic", "convolution")]


def test_the_fused_encoder_path_stays_on_while_watched():
    def spoil(run, *args):
        return run(*args) * 1.01

    model = zoo.chain(a=nn.Linear(8, 16), enc=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    with planted("_transformer_encoder_layer_fwd", spoil, active=lambda x: True):
        result = divergence.compare(
            model, torch.randn(2, 5, 8), devices="cpu,cpu+fastpath=off", backward=False
        )
    assert answers(result) == [("enc", "forward", "kernel", "_transformer_encoder_layer_fwd")]
    assert [e.switch for e in result.findings[0].experiments if e.fixed] == ["fastpath=off"]
    assert any("fuses" in item.reason for item in result.unchecked)


def test_a_weight_that_overflows_in_the_cast_is_a_setup_finding():
    model = zoo.chain(a=nn.Linear(4, 4))
    model.a.weight.data[0, 0] = -1e6
    result = divergence.compare(model, torch.randn(2, 4), devices="cpu,cpu+dtype=float16")
    assert answers(result) == [("a", "setup", "overflow", None)]


def test_dropout_inside_kernels_is_listed_as_unchecked():
    result = divergence.compare(*zoo.transformer(), devices=PAIR, train=True)
    assert "dropout in encoder.layers.0.self_attn" in [item.what for item in result.unchecked]


@pytest.mark.parametrize(
    ("unwatched", "verdict"), [(lambda: 1.0, "identical"), (lambda: 1.0 + faulty(), "inconclusive")]
)
def test_the_unwatched_results_decide_where_watching_changes_them(unwatched, verdict):
    def forward(self, x):
        return x * (3.0 if torch._C._len_torch_dispatch_stack() else unwatched())

    result = divergence.compare(zoo.Net(forward), torch.randn(2, 4), devices=PAIR)
    assert any("moves the results of side 0" in note for note in result.notes)
    assert (result.verdict, result.outputs[0].difference.rel) == (verdict, float(verdict != "identical"))


@pytest.mark.parametrize("second_model", [False, True])
def test_a_fault_that_strikes_only_without_gradients_is_placed(second_model):
    def build(is_wrong):
        return zoo.around(
            lambda self, x: x.tanh() * (1.5 if is_wrong() and not torch.is_grad_enabled() else 1)
        )

    model, x = build(faulty)
    other = {"other": build(lambda: True)[0], "devices": "cpu,cpu"} if second_model else {"devices": PAIR}
    result = divergence.compare(model, x, **other)
    assert [(found.layer, found.phase) for found in result.findings] == [("middle", "forward")]
    assert result.outputs[0].difference.rel > 0.1


def test_a_model_that_needs_gradients_in_its_forward_pass_is_still_compared():
    def forward(self, x):
        return torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)[0]

    result = divergence.compare(zoo.Net(forward, a=nn.Linear(4, 4)), torch.randn(2, 4), devices=PAIR)
    assert result.exit_status == 0 and "the outputs of side 0 without gradients" in [
        u.what for u in result.unchecked
    ]


@pytest.mark.parametrize("forward", [lambda self, x: (self.a(x), None)[1], lambda self, x: x.long()])
def test_no_agreement_is_claimed_for_outputs_or_a_pass_that_were_not_compared(forward):
    result = divergence.compare(zoo.Net(forward, a=nn.Linear(4, 4)), torch.randn(2, 4), devices="cpu,cpu")
    assert (result.verdict, result.exit_status) == ("inconclusive", 2)


def test_a_tolerance_takes_the_place_of_the_rounding_limit():
    assert divergence.compare(*zoo.cnn(), devices="cpu,cpu", exact=True).exit_status == 0
    for strict in ({"exact": True}, {"max_ulp": 1}, {"rtol": 1e-9}):
        result = divergence.compare(*zoo.cnn(), devices="cpu,cpu+dtype=float64", **strict)
        assert answers(result)[0][2] == "tolerance"
    with CASES["scaled by 1e-4"].fault():
        assert divergence.compare(*zoo.cnn(), devices=PAIR, rtol=1e-2, atol=1e-2).verdict == "rounding"
        assert answers(divergence.compare(*zoo.cnn(), devices=PAIR, rtol=0, atol=2e-5))[0][::2] == (
            "second.conv",
            "kernel",
        )


def test_layers_and_depth_narrow_the_recording_and_say_so():
    with CASES["scaled by 1e-4"].fault():
        shallow = divergence.compare(*zoo.cnn(), devices=PAIR, depth=1)
        inside = divergence.compare(*zoo.cnn(), devices=PAIR, layers=["second"])
        outside = divergence.compare(*zoo.cnn(), devices=PAIR, layers=["f*"])
    assert answers(shallow) == [("second", "forward", "kernel", "convolution")]
    assert answers(inside) == CASES["scaled by 1e-4"].answer
    assert (outside.findings, outside.calls) == ([], 4)
    assert any("--layers f*" in item.what for item in outside.unchecked)
    with pytest.raises(divergence.DivergenceError, match="No layer matches"):
        divergence.compare(*zoo.cnn(), devices=PAIR, layers=["nothing"])


def test_changed_predictions_are_counted():
    model = zoo.chain(a=nn.Linear(8, 5))
    with planted("addmm", scaled(-1)):
        (effect,) = divergence.compare(model, torch.randn(6, 8), devices=PAIR).outputs
    assert (effect.changed, effect.predictions, effect.difference.rel) == (6, 6, pytest.approx(2))


def test_a_custom_backward_that_is_wrong_on_one_side_is_placed():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] * (2.0 if torch.backends.mkldnn.enabled else 2.01)

    model = zoo.chain(a=nn.Linear(4, 4), square=zoo.Net(lambda self, x: Square.apply(x)), b=nn.Linear(4, 2))
    result = divergence.compare(model, torch.randn(3, 4), devices=PAIR)
    assert [found[:3] for found in answers(result)] == [("square", "backward", "code")]


def test_a_tie_that_changes_nothing_is_no_finding():
    def forward(self, x):
        order = x.sum(1).clamp(max=0).topk(len(x)).indices
        return torch.empty_like(x).index_copy(0, order, x[order].exp())

    with planted("topk", cases._last_wins):
        assert divergence.compare(zoo.Net(forward), torch.randn(12, 4), devices=PAIR).findings == []
