"""One optimizer's step against the same step in float64."""

import pytest

from divergence.diagnosis.checks import optimizer
from divergence.numerics.formats import Array
from divergence.sides.state import check_update
from tests.support.handmade import entry_of, moved, normal, pair, recording

W, STEP = normal(seed=3), normal(seed=4) / 10


def stepped(dtype, meant, made=None):
    """The optimizer means to take one step, and takes what it `made` of that, as far as the dtype can."""
    old = Array.rounded(W, dtype)
    update = Array.rounded(old.wide() + (meant if made is None else made), dtype).wide() - old.wide()
    side = recording(weights={"w": W}, updates={"w": update}, dtype=dtype)
    entry_of(side, "a", "update", "w").check = check_update(old, update, meant, 1)
    return side


def reasons(a, b):
    return [(finding.reason, finding.side) for finding in optimizer.updates(pair(a, b))]


@pytest.mark.parametrize(("dtype", "close", "far"), [("float32", 1e-4, 1e-3), ("float64", 3e-10, 4e-9)])
def test_an_update_is_held_to_float64(dtype, close, far):
    right = stepped(dtype, STEP)
    assert reasons(right, stepped(dtype, STEP, moved(STEP, close))) == []
    assert reasons(right, stepped(dtype, STEP, moved(STEP, far))) == [("update_kernel", 1)]


def test_one_wrong_element_of_an_update_is_found():
    made = STEP.copy()
    made.flat[abs(made).argmin()] += 1e-3
    assert reasons(stepped("float32", STEP, made), stepped("float32", STEP)) == [("update_kernel", 0)]


@pytest.mark.parametrize(("size", "expected"), [(1.0, []), (5e-3, [("lost_updates", 1)])])
def test_steps_that_a_narrow_dtype_loses_are_found(size, expected):
    assert reasons(stepped("float32", STEP * size), stepped("bfloat16", STEP * size)) == expected


def test_steps_that_both_sides_lose_alike_are_no_divergence():
    assert reasons(*[stepped("bfloat16", STEP * 5e-3)] * 2) == []


def test_other_options_are_named_unless_they_only_pick_an_implementation():
    a, b, c = (
        recording(optimizer={"lr": lr, "fused": fused})
        for lr, fused in (("1", "True"), ("1", "None"), ("2", "True"))
    )
    assert (reasons(a, b), reasons(a, c)) == ([], [("optimizer_options", None)])
