"""Two scripts past the steps that were recorded by layer."""

from dataclasses import replace

import numpy as np
import pytest

from divergence.diagnosis.align import steps
from divergence.diagnosis.align.batches import Aligned
from divergence.diagnosis.checks.summaries.check import SummaryCheck
from divergence.diagnosis.verdict import Summary
from divergence.numerics import summary
from divergence.numerics.formats import Array
from divergence.sides.summaries import of_arrays
from divergence.trace.generation import Generation
from divergence.trace.schema import Grid, Header, SideInfo
from divergence.trace.summaries import BACKWARD, CallSummary, LossSummary, StepSummary, UpdateSummary
from tests.support.handmade import blocked_by, moved, normal

STEPS, FAULTY_STEP = 10, 7


def of(values):
    return of_arrays([Array.rounded(values, "float32") if values.dtype.kind == "f" else Array.of(values)])


def step_of(
    number,
    noise,
    rows=slice(None),
    x=lambda x: x,
    y=lambda y: y,
    gradient=lambda g: g,
    first=1.0,
    rate=1.0,
    loss=2.0,
    **update,
):
    """The arguments after `rows` change one part of a healthy step."""
    given, outputs, gradients = (normal(seed=3 * number + n) for n in range(3))
    weights = normal() + sum(normal(seed=100 + n) for n in range(number)) / 100
    call = CallSummary(
        "Net",
        "",
        True,
        False,
        True,
        {"drop": True},
        inputs={"0": of(x(given)[rows])},
        outputs={"": of(y(moved(outputs, noise))[rows])},
    )
    step = UpdateSummary(
        "Net", {"lr": "0.1"}, stale_gradients=False, state_changed=False,
        gradients=of(gradient(moved(gradients, noise))),
        names=("first", "last"), norms=summary.pack_norms([8 * first, 60]),
        weights_before=None if number else of(weights),
        weights=of(weights + rate * moved(normal(seed=100 + number), noise) / 100),
    )  # fmt: skip
    return StepSummary(
        number, True, None, [call], [LossSummary(BACKWARD, True, value=loss)], [replace(step, **update)]
    )


def followed(a, b, dtype="float32", forms_differ=False):
    result = Summary(Header("diff", "Net", sides=[SideInfo("cpu", dtype=dtype)] * 2))
    check = SummaryCheck(result, forms_differ)
    for both in zip(a, b):
        check.run(Aligned(*both))
    return result.result


def with_fault(dtype="float32", change=lambda step: None, **fault):
    noise = 1e-6 if dtype == "float32" else 1e-2
    theirs = [step_of(n, noise, **(fault if n == FAULTY_STEP else {})) for n in range(STEPS)]
    change(theirs[FAULTY_STEP])
    return followed([step_of(n, 0.0) for n in range(STEPS)], theirs, dtype)


DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@DTYPES
def test_rounding_alone_is_quiet(dtype):
    result = with_fault(dtype)
    assert (result.findings, result.unchecked) == ([], [])


@DTYPES
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"x": lambda x: x * 1.05}, "inputs"),
        ({"x": lambda x: x[::-1]}, "inputs"),
        ({"change": lambda step: step.calls[0].modes.update(drop=False)}, "mode"),
        ({"options": {"lr": "0.2"}}, "optimizer_options"),
        ({"stale_gradients": True}, "stale_gradients"),
        ({"state_changed": True}, "optimizer_state"),
        ({"loss": -2.0}, "script_code"),
        ({"loss": 2.6}, "script_code"),
        ({"rate": 2.0}, "script_step"),
        ({"change": lambda step: step.calls.append(step.calls[0])}, "script_step"),
        ({"change": lambda step: setattr(step.calls[0], "weights_moved", 0.05)}, "script_weights"),
    ],
)
def test_what_a_script_changes_is_named_at_its_step(dtype, fault, reason):
    first = with_fault(dtype, **fault).findings[0]
    assert (first.reason, first.step) == (reason, FAULTY_STEP)


def test_two_close_values_that_swap_places_are_other_data():
    def swapped(x):
        order = np.argsort(x, axis=None)
        x, (i, j) = x.copy(), order[[2000, 2008]]
        x.flat[[i, j]] = x.flat[[j, i]]
        return x

    assert with_fault(x=swapped).findings[0].reason == "inputs"


@DTYPES
@pytest.mark.parametrize(
    ("fault", "what"),
    [
        ({"y": lambda y: y * 1.3}, "the output at step 7"),
        ({"gradient": np.negative}, "the gradients at step 7"),
        ({"first": 0.0}, "the gradient of first at step 7"),
        ({"change": lambda step: step.calls.append(CallSummary("Net"))}, "a call of Net in step 7"),
        ({"change": lambda step: step.updates.clear()}, "an optimizer's step in step 7"),
    ],
)
def test_a_jump_or_a_missing_call_is_no_agreement(dtype, fault, what):
    assert what in blocked_by(with_fault(dtype, **fault))


def test_facts_are_compared_after_the_numbers_have_drifted_apart():
    theirs = [step_of(n, min(1e-4 * 4**n, 1.0), stale_gradients=n == 9) for n in range(STEPS)]
    result = followed([step_of(n, 0.0) for n in range(STEPS)], theirs)
    assert ([(found.reason, found.step) for found in result.findings], blocked_by(result)) == (
        [("stale_gradients", 9)],
        "",
    )
    assert "gradually" in result.unchecked[0].reason


def test_an_input_that_is_computed_from_outputs_may_differ_as_they_do():
    theirs = [step_of(n, 1e-6, x=lambda x, n=n: moved(x, 1e-5) if n else x) for n in range(STEPS)]
    assert followed([step_of(n, 0.0) for n in range(STEPS)], theirs).findings == []


@pytest.mark.parametrize(
    ("fault", "reasons"),
    [({}, []), ({"options": {"lr": "0.2"}}, ["optimizer_options"]), ({"x": np.tanh}, ["inputs"])],
)
def test_ranks_are_joined_and_one_odd_rank_shows(fault, reasons):
    def rank(place):
        for n in range(STEPS):
            own = fault if (n, place) == (FAULTY_STEP, 3) else {}
            yield replace(step_of(n, 1e-6, slice(place, None, 4), **own), grid=Grid(4, place))

    alone = steps.joined([(step_of(n, 0.0) for n in range(STEPS))])
    result = followed(alone, steps.joined([rank(place) for place in range(4)]), forms_differ=True)
    assert ([found.reason for found in result.findings], blocked_by(result)) == (reasons, "")


def drifted(last):
    """Ten steps that drift wholly apart, and then one whose outputs are changed by `last`."""
    theirs = [step_of(n, min(1e-4 * 4**n, 0.5)) for n in range(STEPS)] + [step_of(STEPS, 0.5, y=last)]
    return followed([step_of(n, 0.0) for n in range(STEPS + 1)], theirs)


@pytest.mark.parametrize(("factor", "is_blocked"), [(1.5, False), (0.1, True), (np.nan, True)])
def test_outputs_that_have_drifted_apart_must_still_be_numbers_of_one_size(factor, is_blocked):
    assert bool(blocked_by(drifted(lambda y: y * factor))) == is_blocked


def with_calls(mine, theirs, noise=1e-6, **fields):
    """Healthy steps, of which the last also has these calls without gradients."""
    a, b = ([step_of(n, each) for n in range(STEPS)] for each in (0.0, noise))
    a[-1].calls, b[-1].calls = a[-1].calls + mine, b[-1].calls + theirs
    for name, values in fields.items():
        for side, value in zip((a, b), values):
            setattr(side[-1], name, value)
    return followed(a, b, "float32" if noise < 1e-4 else "bfloat16")


def call_of(x, y, **fields):
    return CallSummary("Net", inputs={"0": of(x)}, outputs={"": of(y)}, **fields)


LABELS = np.random.default_rng(0).integers(0, 5, 400)


@pytest.mark.parametrize(("changed", "is_blocked"), [(2, False), (400, True)])
def test_a_few_labels_may_flip_beside_numbers_that_differ(changed, is_blocked):
    a, b = call_of(normal(), normal()), call_of(normal(), moved(normal(), 1e-6))
    a.outputs["labels"], b.outputs["labels"] = of(LABELS), of((LABELS + (np.arange(400) < changed)) % 5)
    assert bool(blocked_by(with_calls([a], [b]))) == is_blocked


def test_a_lone_number_near_zero_is_measured_on_its_usual_scale():
    def calls(error):
        return [call_of(normal(), np.array([value + error])) for value in (1.0, -0.8, 2e-6)]

    assert blocked_by(with_calls(calls(0.0), calls(-1e-5))) == ""


@pytest.mark.parametrize(("noise", "is_blocked"), [(3e-4, True), (1e-2, False)])
def test_the_next_token_may_differ_only_where_rounding_could_flip_it(noise, is_blocked):
    a, b = ([call_of(np.array([[n]]), normal(), continues=True)] for n in (3, 4))
    assert ("other tokens" in blocked_by(with_calls(a, b, noise))) == is_blocked


def test_the_options_of_a_generation_are_compared_in_a_training():
    both = [[Generation(returned=size, options={"no_repeat_ngram_size": size})] for size in "01"]
    assert [f.reason for f in with_calls([], [], 1e-2, generations=both).findings] == ["generation_options"]


@pytest.mark.parametrize(("fed_back", "reasons"), [(("0",), []), ((), ["inputs"])])
def test_labels_may_differ_if_each_side_took_them_from_its_own_outputs(fed_back, reasons):
    a, b = ([call_of(labels, normal(), fed_back=fed_back)] for labels in (LABELS, np.sort(LABELS)))
    assert [found.reason for found in with_calls(a, b).findings] == reasons


@pytest.mark.parametrize(("gap", "reasons"), [(2e-6, []), (1e-4, ["inputs"])])
def test_an_input_that_was_data_may_come_to_differ_only_as_the_outputs_do(gap, reasons):
    assert [found.reason for found in with_fault(x=lambda x: moved(x, gap)).findings] == reasons


@pytest.mark.parametrize(("factor", "is_blocked"), [(1.0, False), (-3.0, True)])
def test_gradients_that_no_optimizer_takes_are_compared(factor, is_blocked):
    a, b = (
        [call_of(normal(), normal(), gradients={"inputs' gradients": of(normal() * f)})] for f in (1, factor)
    )
    assert bool(blocked_by(with_calls(a, b))) == is_blocked


@pytest.mark.parametrize(("size", "is_blocked"), [(1.0, True), (0.05, True), (0.001, False)])
def test_gradients_that_are_all_a_little_larger_are_a_jump_unless_they_have_vanished(size, is_blocked):
    a, b = (
        [
            step_of(n, noise, gradient=lambda g, n=n, f=factor: g * size * f if n == 9 else g)
            for n in range(STEPS)
        ]
        for noise, factor in ((0.0, 1.0), (1e-6, 1.05))
    )
    assert ("the gradients' size at step 9" in blocked_by(followed(a, b))) == is_blocked
