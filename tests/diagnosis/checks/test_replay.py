"""One call on the same inputs, against its noise floor."""

import numpy as np
import pytest

from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.terms import Slot
from divergence.trace.schema import COMPILED, Op
from tests.support.handmade import ArrayRunner, Y, compared, found, moved, normal, recording

OUTPUT, GRADIENT = Slot("a", 0, "output", ""), Slot("a", 0, "grad", "input:0")
AT_FAULT = [("a", "forward", "kernel")]
WITH_GIANTS = Y.copy()
WITH_GIANTS[0, :4] = 2000


def judged(made, truth=Y, floor=1e-9, loud=None, right=None, dtype="float32", ops=("mm",), **runner):
    """Side 0 has the `right` result, by default the truth. Noise moves it by `floor`, louder by `loud`."""
    a, b = (
        recording({"a": each}, dtype=dtype, ops=ops) for each in (truth if right is None else right, made)
    )
    return compared(
        (a, b), runner=ArrayRunner(b, {OUTPUT: truth}, lambda n: loud if loud and n > 1 else floor, **runner)
    )


@pytest.mark.parametrize(
    ("dtype", "floor", "close", "far"), [("float32", 1e-7, 2e-5, 5e-5), ("bfloat16", 3e-3, 0.02, 0.04)]
)
def test_an_error_may_be_so_many_floors(dtype, floor, close, far):
    assert judged(moved(Y, close), floor=floor, dtype=dtype).verdict == "rounding"
    result = judged(moved(Y, far), floor=floor, dtype=dtype)
    assert (found(result), result.findings[0].side) == (AT_FAULT, 1)


def test_one_wrong_element_is_found_though_the_whole_is_close():
    made = Y.copy()
    made[3, 5] += 2e-4 * (abs(made[3, 5]) + 1)
    assert found(judged(made)) == AT_FAULT


@pytest.mark.parametrize(("dtype", "error"), [("float32", 4e-4), ("bfloat16", 0.1)])
def test_one_wrong_row_is_found_beside_huge_values(dtype, error):
    made = WITH_GIANTS.copy()
    made[9] = moved(made[9], error)
    assert found(judged(made, WITH_GIANTS, dtype=dtype)) == AT_FAULT


@pytest.mark.parametrize(
    ("rows", "lean", "noise", "options"),
    [
        (64, 0.006, 0.008, {}),
        (4, 0.01, 0.0, {}),
        (64, 0.01, 0.0, {"floor": 3e-3}),
        (64, 0.01, 0.0, {"constants_lean": 0.002}),
    ],
)
def test_a_lean_is_found_below_the_limit_for_noise(rows, lean, noise, options):
    truth = Y[:rows]
    assert judged(moved(truth, 0.012), truth, dtype="bfloat16", **options).verdict == "rounding"
    assert found(judged(moved(truth, noise) * (1 + lean), truth, dtype="bfloat16", **options)) == AT_FAULT


def test_a_lean_that_rounded_constants_give_is_rounding():
    assert judged(Y * 1.01, dtype="bfloat16", constants_lean=0.01).verdict == "rounding"


@pytest.mark.parametrize(("error", "expected"), [(1.5e-4, []), (3e-4, AT_FAULT)])
def test_behind_a_kink_an_error_may_be_what_loud_noise_trips(error, expected):
    assert found(judged(moved(Y, error), loud=1e-4, ops=("mm", "relu"))) == expected


@pytest.mark.parametrize(("dtype", "floor", "error"), [("float32", 1e-6, 7e-5), ("bfloat16", 0.01, 0.05)])
def test_a_compiled_piece_is_looked_into_below_its_limit(dtype, floor, error):
    result = judged(moved(Y, error), floor=floor, dtype=dtype, ops=(COMPILED,))
    assert "its parts cannot be compiled alone" in [item.reason for item in result.unchecked]


def test_a_high_floor_does_not_hide_a_wrong_op():
    wrong = Op(
        "exp", "forward", error=Difference(distance=1.0, scale=100.0), limit=Limit(1e-5), independent=True
    )
    result = judged(moved(Y, 5e-5), floor=1e-6, ops=("exp", "mm"), wrong_op=wrong)
    assert (found(result), result.findings[0].op.name) == (AT_FAULT, "exp")


@pytest.mark.parametrize(
    ("other_error", "reason", "side"), [(5e-4, "amplified", None), (1e-5, "precision", 1)]
)
def test_rounding_is_not_said_to_be_magnified_where_one_side_is_far_further_from_float64(
    other_error, reason, side
):
    result = judged(moved(Y, 1e-3), right=moved(Y, other_error, seed=2), floor=1e-4)
    assert (found(result), result.findings[0].side) == ([("a", "forward", reason)], side)


@pytest.mark.parametrize(("forward_error", "is_blamed"), [(0.03, True), (0.3, False)])
def test_only_a_forward_pass_that_rounding_changes_wholly_excuses_its_gradient(forward_error, is_blamed):
    upstream, gradient = normal(seed=5), normal(seed=6)
    a = recording({"a": moved(Y, forward_error, seed=2)}, gradients={"a": upstream, "": gradient})
    b = recording({"a": moved(Y, forward_error)}, gradients={"a": upstream, "": np.flip(gradient) * 1000})
    result = compared((a, b), runner=ArrayRunner(b, {OUTPUT: Y, GRADIENT: gradient}, lambda _: 0.01))
    assert (("a", "backward", "kernel") in found(result)) == is_blamed
