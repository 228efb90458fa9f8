"""The check of results, alone: no layer has a say here."""

from dataclasses import replace

import numpy as np
import pytest

from divergence.diagnosis.checks.results import ResultCheck, open_lines
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import HARMLESS
from divergence.numerics.limits import control_noise, kink_noise
from divergence.trace.schema import Entry
from tests.support.handmade import X, Y, entry_of, moved, normal, pair, recording, stored

G, W = normal(seed=3), normal(seed=4)


def gaps(*steps):
    """Those of the last step."""
    check = ResultCheck()
    for number, (a, b) in enumerate(steps):
        both, ledger = pair(a, b, number), Ledger()
        check.run(both, ledger, open_lines(both, ledger), outputs_may_drift=number > 0)
    return {doubt.gap for doubt in ledger.doubts(has_findings=False)}


def of_gradients(a, b, **options):
    return tuple(recording(weight_gradients=each, **options) for each in (a, b))


def of_outputs(gap, **options):
    return recording(**options), recording({"a": moved(Y, gap)}, **options)


@pytest.mark.parametrize(("dtype", "close", "far"), [("float32", 3e-4, 4e-4), ("bfloat16", 0.08, 0.1)])
def test_outputs_must_keep_half_of_their_digits(dtype, close, far):
    assert gaps(of_outputs(close, dtype=dtype)) == set()
    assert gaps(of_outputs(far, dtype=dtype)) == {Gap.NO_CONTROL}
    assert gaps(of_outputs(far, dtype=dtype, control=far)) == {Gap.MAGNIFIED}


@pytest.mark.parametrize(
    ("size", "light", "close", "far"),
    [(4096, False, 3e-3, 1e-2), (4096, True, 5e-3, 3e-2), (4, False, 8e-3, 5e-2)],
)
def test_a_gradient_may_be_a_few_times_as_far_apart_as_the_control_took_it(size, light, close, far):
    own = normal(size)
    for gap, expected in ((close, set()), (far, {Gap.BEYOND_CONTROL})):
        assert gaps(of_gradients({"w": own}, {"w": moved(own, gap)}, control=1e-3, light=light)) == expected


@pytest.mark.parametrize("factor", [1.3, 1 / 1.3, 0.0, -1.0])
def test_no_control_admits_another_size_or_sign(factor):
    assert gaps(of_gradients({"w": G}, {"w": G * factor}, control=0.3, light=True)) == {Gap.MULTIPLE}


def test_that_holds_for_one_small_gradient_among_large_ones():
    small = normal(64) / 10
    assert gaps(of_gradients({"w": G, "b": small}, {"w": G, "b": small * 1.3}, control=0.1)) == {Gap.MULTIPLE}


def test_a_gradient_that_is_all_rounding_may_be_anything_beside_the_others():
    a, b = of_gradients(
        {"w": G, "b": normal(64) * 1e-8}, {"w": G, "b": normal(64, seed=1) * 3e-8}, control=1e-5
    )
    control = entry_of(a, "a", "param_grad", "b")
    control.control = replace(control.control, rel=30.0)
    assert gaps((a, b)) == set()


def test_it_may_have_another_size_again_when_nothing_is_attached():
    a, b = of_gradients(
        {"w": G, "b": normal(64) * 1e-8}, {"w": G, "b": normal(64, seed=1) * 3e-6}, control=1e-5
    )
    control = entry_of(b, "a", "param_grad", "b")
    control.control = replace(control.control, rel=1.5)
    b.entries.append(Entry("a", 0, "plain_grad", "b", stored(normal(64, seed=2) * 1e-5)))
    assert gaps((a, b)) == set()


def test_a_gross_error_needs_a_control_that_parts_nearly_as_far():
    far = of_gradients({"w": G}, {"w": moved(G, 0.6)}, control=0.2)
    assert gaps(far) == {Gap.BEYOND_CONTROL}
    assert gaps(of_gradients({"w": G}, {"w": moved(G, 0.6)}, control=0.4)) == {Gap.ROUNDING_AS_LARGE}


def test_the_control_behind_a_kink_is_never_gross():
    assert kink_noise(control_noise("bfloat16"), largest=1.0, norm=1.0) < 0.1


@pytest.mark.parametrize(("gap", "expected"), [(1e-2, set()), (0.1, {Gap.NO_CONTROL})])
def test_an_update_may_differ_by_the_last_bits_of_the_coarser_weights(gap, expected):
    a = recording(weights={"w": W}, updates={"w": G * 1e-5})
    b = recording(weights={"w": W}, updates={"w": moved(G, gap) * 1e-5}, dtype="float64")
    assert gaps((a, b)) == gaps((b, a)) == expected


@pytest.mark.parametrize(("gap", "expected"), [(0.04, set()), (0.15, {Gap.BEYOND_CONTROL})])
def test_adam_may_magnify_rounding_only_to_its_root(gap, expected):
    options = {"weights": {"w": W}, "optimizer": {"type": "Adam"}, "control": 1e-4}
    assert gaps(tuple(recording(updates={"w": each}, **options) for each in (G, moved(G, gap)))) == expected


def test_a_result_that_one_side_lacks_is_never_agreement():
    a, b = of_gradients({"w": G, "b": G}, {"w": G})
    a.entries.append(Entry("", 0, "output", "logits", stored(Y)))
    assert gaps((a, b)) == {Gap.MISSING_GRADIENT, Gap.MISSING_OUTPUT}


@pytest.mark.parametrize(
    ("role", "expected"), [("plain_output", Gap.MULTIPLE), ("inference_output", Gap.INFERENCE)]
)
def test_the_passes_with_nothing_attached_decide(role, expected):
    a, b = recording(), recording()
    for side, factor in ((a, 1.0), (b, 2.0)):
        side.entries.append(Entry("", 0, role, "", stored(Y * factor)))
    assert gaps((a, b)) == {expected}


def test_other_labels_are_excused_only_later_and_beside_numbers_that_agree():
    def with_labels(labels, numbers=True):
        made = recording({"a": Y if numbers else np.arange(4)})
        made.entries.append(Entry("", 0, "output", "labels", stored(np.array(labels))))
        return made

    same, other = (with_labels([1, 2]),) * 2, (with_labels([1, 2]), with_labels([1, 3]))
    assert (gaps(other), gaps(same, other)) == ({Gap.OTHER_WHOLE_NUMBERS}, {Gap.FLIPPED_WHOLE_NUMBERS})
    assert gaps(same, (with_labels([1, 2], False), with_labels([1, 3], False))) == {Gap.OTHER_WHOLE_NUMBERS}


# With no control


def test_outputs_may_drift_gradually_to_any_distance():
    steps = [of_outputs(1e-4 * 3**n) for n in range(10)]
    assert all(gaps(*steps[:count]) <= HARMLESS for count in range(1, 11))
    assert gaps(*steps) == {Gap.DRIFTED}


@pytest.mark.parametrize(("gap", "expected"), [(2e-3, set()), (1e-2, {Gap.NO_CONTROL})])
def test_a_jump_is_not_drift(gap, expected):
    assert gaps(of_outputs(3e-4), of_outputs(gap)) == expected


@pytest.mark.parametrize("reached", [0.05, 0.28])
def test_a_sign_shows_until_the_numbers_are_lost(reached):
    before = [of_outputs(reached / 4**n) for n in reversed(range(6))]
    assert gaps(*before, (recording(), recording({"a": -Y}))) == {Gap.MULTIPLE}


@pytest.mark.parametrize(("given", "close", "far"), [(1e-3, 0.02, 0.1), (0.1, 0.19, 0.6)])
def test_outputs_inherit_a_bounded_multiple_of_their_inputs_gap(given, close, far):
    for gap, expected in ((close, set()), (far, {Gap.NO_CONTROL})):
        assert gaps((recording(), recording({"a": moved(Y, gap)}, moved(X, given)))) == expected


@pytest.mark.parametrize(("outputs", "close", "far"), [(1e-6, 0.15, 0.3), (2.5e-3, 0.35, 0.6)])
def test_gradients_may_jump_as_behind_a_kink_and_no_further(outputs, close, far):
    def step(gap):
        a = recording(weight_gradients={"w": G}, dtype="bfloat16" if outputs > 1e-3 else "float32")
        return a, recording(
            {"a": moved(Y, outputs)}, weight_gradients={"w": moved(G, gap)}, dtype=a.calls[0].dtype
        )

    assert gaps(step(close)) <= HARMLESS and gaps(step(far)) == {Gap.NO_CONTROL}


@pytest.mark.parametrize(("gap", "is_harmless"), [(0.3, True), (0.65, False)])
def test_updates_may_differ_where_adam_steps_on_rounding(gap, is_harmless):
    unrelated = moved(G, gap) / np.hypot(1, gap)
    a = recording(weight_gradients={"w": G}, updates={"w": G})
    b = recording(weight_gradients={"w": moved(G, 1e-6)}, updates={"w": unrelated})
    assert (gaps((a, b)) <= HARMLESS) == is_harmless
