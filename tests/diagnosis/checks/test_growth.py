"""Two free passes: whether a result is further apart than its operands explain."""

import pytest

from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.trace.schema import Check
from tests.support.handmade import Y, blocked_by, compared, entry_of, found, moved, normal, recording

Z, G, H = normal(seed=3), normal(seed=4), normal(seed=5)
JUMPS = "b: its error jumps for no known reason"


def two_layers(first, second, **options):
    """The outputs of the layers `a` and `b` are that far apart."""
    return recording({"a": Y, "b": Z}, **options), recording(
        {"a": moved(Y, first), "b": moved(Z, second)}, **options
    )


def checked(steps, error=1e-7):
    for made in steps:
        for call in made.calls:
            call.checked = True
            entry_of(made, call.layer, "output").check = Check(
                Difference(distance=error, scale=1.0), Limit.nominal("float32")
            )
    return steps


def test_an_error_that_grows_as_its_control_did_is_rounding():
    assert compared(checked(two_layers(1e-6, 1e-5, control=1e-5))).verdict == "rounding"


def test_sides_that_each_agree_with_their_own_float64_run_other_code():
    assert found(compared(checked(two_layers(1e-6, 1e-3, control=1e-5)))) == [("b", "forward", "code")]


def test_a_side_that_fails_its_own_check_is_named():
    a, b = checked(two_layers(0.0, 1e-3, control=1e-5))
    entry_of(b, "b", "output").check = Check(Difference(distance=1e-3, scale=1.0), Limit.nominal("float32"))
    (finding,) = compared((a, b)).findings
    assert (finding.layer, finding.cause, finding.side) == ("b", "kernel", 1)


def test_without_a_control_a_jump_is_no_finding_and_no_agreement():
    assert compared(two_layers(2e-6, 1e-4, light=True)).verdict == "rounding"
    result = compared(two_layers(2e-6, 0.02, light=True))
    assert (result.findings, JUMPS in blocked_by(result)) == ([], True)


@pytest.mark.parametrize(("gap", "is_jump"), [(0.02, False), (0.1, True)])
def test_a_threshold_may_turn_an_error_into_about_its_root(gap, is_jump):
    assert (JUMPS in blocked_by(compared(two_layers(1e-7, gap, light=True, ops=("round",))))) == is_jump


@pytest.mark.parametrize(("gap", "is_jump"), [(1e-3, False), (0.016, True)])
def test_a_light_step_holds_gradients_to_the_last_control(gap, is_jump):
    def step(gap, **options):
        a = recording({"b": Y}, gradients={"b": G, "": H}, **options)
        return a, recording({"b": Y}, gradients={"b": moved(G, 1.2e-6), "": moved(H, gap)}, **options)

    assert (JUMPS in blocked_by(compared(step(1e-6, control=1e-5), step(gap, light=True)))) == is_jump


@pytest.mark.parametrize(
    ("factor", "words"), [(1.3, "1.3 times as large"), (-1.0, "other sign"), (0.0, "all zero")]
)
def test_another_size_or_sign_is_a_finding_however_wide_the_limit(factor, words):
    options = {"dtype": "bfloat16", "control": 0.2, "light": True}
    a, b = (
        recording({"a": Y, "b": Z}, **options),
        recording({"a": moved(Y, 0.02), "b": Z * factor}, **options),
    )
    (finding,) = compared((a, b)).findings
    assert (finding.layer, finding.cause, words in finding.detail) == ("b", "code", True)
