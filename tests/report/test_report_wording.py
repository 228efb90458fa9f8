"""What every format must say about each kind of result."""

import math
import re
from dataclasses import replace
from html import unescape

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from synthetic_results import (
    FOR_PEOPLE,
    FORMATS,
    apart,
    fault,
    header,
    recorded,
    repeated,
    result,
    tf32,
    trained,
)  # fmt: skip

from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.report import advice, headline, overview, wording
from divergence.terms import CAUSES
from divergence.trace.result import Cost, Curves, Row
from divergence.trace.schema import Experiment, Header, Unchecked


@pytest.fixture(params=FOR_PEOPLE)
def say(request):
    """The report with its escapes and line breaks undone."""

    def said(made):
        text = re.sub(r'<span class="whole">(.*?)</span>', r"\1", FOR_PEOPLE[request.param](made))
        return " ".join(unescape(text).replace("\\", "").split())

    return said


def fact(made, label):
    return {f.label: f.text for f in wording.account(made, 0).facts}[label]


def test_every_format_words_a_finding_alike(say):
    text = say(result(fault()))
    for words in (
        "kernel (confirmed): convolution disagrees with float64",
        "net.py:12: y = self.conv(x)",
        "1.0e-04 relative in its output; rounding explains up to 7.6e-06",
        "median 1,190, p99 2,200, max 2,301 in float32",
        "cuda is 1.0e-04 from the float64 result; cpu is 2.0e-07",
        "convolution(input=float32[4,8,16,16] strides (2048,1,128,8), weight=float32[8,8,3,3]",
        "only in the last channel; worst at [1,7,2,3]: 0.5625, not 0.5",
        "takes the output error from 4.0e-03 to 2.0e-04",
        "torch.backends.cudnn.enabled = False",
        "1 of 4 predictions changed",
        "seeded, 4x3x32x32",
        "divergence repro result.h5 -o repro",
    ):
        assert words in text


def test_tf32_alone_leads_with_the_lines_that_turn_it_off(say):
    text = say(result(tf32()))
    assert text.index("TF32 only") < text.index("torch.backends.cudnn.allow_tf32 = False")
    assert "--allow precision" in text


def test_a_real_fault_leads_though_tf32_comes_first(say):
    made = result(tf32(), fault())
    assert headline.verdict(made).headline == "block2.conv (Conv2d), forward pass"
    assert "TF32 only" not in say(made)
    assert "TF32 comes before it, in stem" in say(made)


def test_emulation_is_labelled(say):
    assert "TF32 only (emulated)" in say(
        result(tf32(), header=header(second="cpu+tf32=emulate", tf32="emulate"))
    )
    assert "TF32 emulation" in say(result(header=header(second="cpu+tf32=emulate", tf32="emulate")))
    assert "emulat" not in say(result(tf32()))


def test_a_guess_at_tf32_promises_no_cure(say):
    text = say(result(tf32(confirmed=False, experiments=[])))
    assert "TF32 only (suspected)" in text and "not tried here" in text
    assert "Nothing is broken" not in text


def test_no_flag_is_offered_for_tf32_that_is_already_off():
    made = result(tf32(experiments=[]), header=header(tf32="off"))
    remedy = advice.remedy(made, made.findings[0])
    assert remedy.lines == () and "already off" in remedy.text


def test_inconclusive_is_never_agreement(say):
    gap = Unchecked("the backward pass", "side 1 has none", essential=True)
    text = say(result(verdict="inconclusive", unchecked=[gap]))
    assert "could not check the backward pass" in text and "cuda has none" in text
    assert "sides agree" not in text


def test_allowed_findings_say_so_and_give_way(say):
    assert "Every finding is allowed (exit status 0)" in say(result(fault(allowed=True)))
    assert headline.ranked(result(fault(allowed=True), tf32(), fault("head"))) == [2, 1, 0]


@pytest.mark.parametrize("reason", ["tie", "token_tie", "tf32", "quantised", "nondeterministic"])
def test_what_is_allowed_already_is_not_advised(reason, say):
    assert "--allow" in say(result(fault(reason=reason, experiments=[])))
    assert "--allow" not in say(result(fault(reason=reason, experiments=[], allowed=True)))


def test_only_evidence_says_that_nothing_is_broken(say):
    tie, gap = fault(reason="tie"), Unchecked("the backward pass", "side 1 has none", essential=True)
    assert "Nothing is broken" in say(result(tie))
    for made in (result(replace(tie, confirmed=False)), result(tie, fault()), result(tie, unchecked=[gap])):
        assert "Nothing is broken" not in say(made)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([{"trace": "cloud.h5"}, {"trace": "laptop.h5"}], "is 1 in cloud.h5 and 2 in laptop.h5"),
        ([{"trace": "run.h5"}, {"trace": "run.h5"}], "is 1 on cpu and 2 on cuda"),
        ([{"trace": "cloud.h5"}, {}], "is 1 in cloud.h5 and 2 on cuda"),
        ([{"model": "a.pt (Net)"}, {"model": "q.pt (Net)"}], "is 1 in a.pt and 2 in q.pt"),
        ([{"model": "Net"}, {"model": "Net", "spec": "cpu"}], "is 1 in the first model and 2 in the second"),
        ([{}, {"spec": "cpu"}], "is 1 on side 0 and 2 on side 1"),
    ],
)
def test_sides_go_by_their_names(say, fields, expected):
    top = replace(header(), sides=[replace(side, **own) for side, own in zip(header().sides, fields)])
    assert expected in say(result(fault(detail="eps is 1 on side 0 and 2 on side 1"), header=top))


def test_a_finding_that_measured_nothing_shows_its_layers_figures():
    made = result(fault(reason="mode", phase="setup", difference=None, tensor=""))
    assert fact(made, "Error") == "1.0e-04 relative in its output" and "median 1,190" in fact(made, "ULP")


def test_estimates_are_labelled(say):
    text = say(result(fault(difference=apart(1e-4, estimated=True)), estimated=True))
    assert "about 1.0e-04 relative (estimated)" in text and "sketches are estimates" in text


def test_a_clean_repeat_claims_only_its_runs(say):
    text = say(repeated())
    assert "identical in 6 runs" in text and "deterministic" not in text


def test_a_repeat_that_varies_gives_its_remedy_and_price(say):
    flaky = fault(reason="nondeterministic", side=None, experiments=[])
    made = repeated(
        flaky, outcomes=4, spread=apart(3e-7), remedy=("deterministic=on", "threads=1"), slowdown=1.4,
        no_deterministic_version=("grid_sampler_2d_backward",),
    )  # fmt: skip
    for words in (
        "4 distinct outcomes in 6 runs", "3.0e-07 relative", "1.40 times the run time",
        "grid_sampler_2d_backward", "torch.use_deterministic_algorithms(True) torch.set_num_threads(1)",
    ):  # fmt: skip
        assert words in say(made)


def test_training_shows_both_gaps_and_the_first_bits(say):
    text = say(trained()).lower()
    for words in ("loss gap", "weight gap", "0 to 1.0e-02", "simulated", "head, step 15, backward pass"):
        assert words in text


def test_a_recording_compares_nothing_yet(say):
    clean, wrong = say(recorded()), say(recorded(fault(side=0, against_float64=True), command="run"))
    assert "no layer is wrong against float64 here" in clean and "agree" not in clean
    assert "divergence compare MODEL --against cloud.h5" in clean
    assert "wrong against float64:" in wrong and "divergence diff cloud.h5 OTHER.h5" in wrong


def test_the_results_own_next_command_wins(say):
    text = say(result(fault(), next_command="divergence run --full-step 3 train.py"))
    assert "divergence run --full-step 3 train.py" in text and "divergence repro" not in text


def test_a_strangers_next_command_runs_nothing_else():
    assert overview.next_command(result(next_command="touch x")).startswith("divergence report")
    assert (
        overview.next_command(result(next_command="divergence demo; touch x")) == "divergence 'demo;' touch x"
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"side": 1}, "0.5625, not 0.5"),
        ({"side": 0}, "0.5, not 0.5625"),
        ({"side": 0, "against_float64": True}, "0.5625, not 0.5"),
        ({"side": None}, "0.5 vs 0.5625"),
    ],
)
def test_the_wrong_value_comes_first(fields, expected):
    assert fact(result(fault(**fields)), "Pattern").endswith(expected)


def test_values_get_enough_digits_to_differ():
    assert wording.values((1.0, 1.0 + 2**-40)) == ("1", "1.0000000000009")


def test_one_wrong_element_explains_a_finding_under_the_limit():
    finding = fault(difference=apart(1e-6, worst=0.02), limit=Limit(7.6e-6, 6e-5))
    assert "the worst element is off by 2.0e-02, limit 6.0e-05" in fact(result(finding), "Error")


def test_nan_is_counted_not_measured():
    made = result(fault(difference=apart(1e-7, nonfinite=12), cost=Cost("outputs", math.inf, 1e-7)))
    assert fact(made, "Error") == "unmatched inf or NaN (12 elements) in its output"
    assert "clears the inf or NaN" in fact(made, "Effect")


def test_each_cause_has_advice_of_its_own():
    made = result()
    texts = {advice.remedy(made, fault(reason=cause, experiments=[])).text for cause in CAUSES}
    assert len(texts) == len(CAUSES)


def test_a_strangers_switch_gives_no_code():
    finding = fault(experiments=[Experiment("threads=1); import os; (1", 1, 0.0, True)])
    assert advice.remedy(result(finding), finding).lines == ()


_figure = st.none() | st.floats()
_difference = st.builds(
    Difference, distance=st.floats(), scale=st.floats(), other_scale=st.just(1.0), nonfinite=st.integers(0, 1)
)
_series = st.lists(_figure, max_size=4)
_heatmap = st.lists(st.lists(st.floats(), max_size=3), max_size=3)
_finding = st.builds(
    fault, side=st.none() | st.integers(-3, 3), difference=st.none() | _difference,
    errors=st.tuples(_figure, _figure), limit=st.none() | st.builds(Limit, st.floats(), st.floats()),
    cost=st.none() | st.builds(Cost, st.just("outputs"), st.floats(), st.floats()),
    op=st.sampled_from([None, replace(fault().op, operands=())]), reason=st.sampled_from(["kernel", "tf32"]),
    pattern=_heatmap.map(lambda cells: replace(fault().pattern, heatmap=cells)),
)  # fmt: skip
_row = st.builds(
    Row, st.just("block2.conv"), st.just(0), st.sampled_from(["forward", "other"]), st.just(""),
    st.sampled_from(["diverged", "odd"]), _figure, _figure, _figure,
)  # fmt: skip


@settings(
    max_examples=100, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(
    findings=st.lists(_finding, max_size=2), rows=st.lists(_row, max_size=3), coverage=st.floats(),
    curves=st.none() | st.builds(Curves, loss_gap=_series, weight_gap=_series, control_loss_gap=_series),
    top=st.sampled_from([Header("?"), header()]),
    verdict=st.sampled_from(["diverged", "recorded", "rounding", "?"]),
)  # fmt: skip
def test_any_stored_figures_can_be_reported(findings, top, **fields):
    made = result(*findings, header=top, **fields)
    word = headline.verdict(made).word.lower()
    assert all(word in render(made).lower() for render in FORMATS.values())
