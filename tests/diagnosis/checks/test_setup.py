"""Differences in set-up, and what two scripts do around their calls."""

import numpy as np
import pytest

from tests.support.handmade import X, Y, compared, found, moved, normal, recording

W, G = normal(seed=3), normal(seed=4)


def test_another_batch_is_named():
    (finding,) = compared((recording(), recording(x=X * 255))).findings
    assert (finding.cause, finding.detail) == ("inputs", "inputs are scaled by 255")


@pytest.mark.parametrize(("gap", "expected"), [(3e-7, []), (4e-6, [("a", "setup", "changed_weights")])])
def test_weights_may_differ_only_in_their_last_bits(gap, expected):
    assert found(compared(tuple(recording(weights={"w": each}) for each in (W, moved(W, gap))))) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"), [({}, []), ({"track_running_stats": "True"}, [("a", "setup", "mode")])]
)
def test_a_mode_counts_where_it_matters(arguments, expected):
    a, b = recording(), recording()
    b.calls[1].training = True
    for made in (a, b):
        made.calls[1].builtin, made.calls[1].arguments = True, arguments
    assert found(compared((a, b))) == expected


@pytest.mark.parametrize(("gap", "expected"), [(5e-4, []), (5e-3, [("", "setup", "inputs")])])
def test_a_script_may_hand_one_calls_outputs_to_the_next(gap, expected):
    first = recording(), recording({"a": moved(Y, 1e-6)})
    assert found(compared(first, (recording(), recording(x=moved(X, gap))), scripts=True)) == expected


@pytest.mark.parametrize(
    ("dtype", "outputs", "loss", "close", "far"),
    [
        ("float32", 0.0, 2.0, 2.001, 2.01),
        ("float32", 1e-6, 2.0, 2.01, 2.1),
        ("bfloat16", 0.01, 1e-3, 0.015, 0.1),
        ("bfloat16", 0.01, 2.0, 2.3, 2.6),
    ],
)
def test_a_loss_may_differ_only_as_its_outputs_explain(dtype, outputs, loss, close, far):
    for other, expected in (
        (close, []),
        (far, [("", "backward", "script_code")]),
        (-2.0, [("", "backward", "script_code")]),
    ):
        a, b = recording(dtype=dtype, loss=loss), recording({"a": moved(Y, outputs)}, dtype=dtype, loss=other)
        assert found(compared((a, b), scripts=True)) == expected


def training(moves, gradient_gap=0.0, optimizer="SGD", updates=None):
    """Two steps. `moves` has each weight's move on each side; the optimizer made those, or else `updates`."""
    start = {name: normal(*both[0].shape, seed=9) for name, both in moves.items()}

    def call(side, has_moved):
        gradients = {name: moved(both[0], gradient_gap * side) for name, both in moves.items()}
        weights = {name: start[name] + both[side] * has_moved for name, both in moves.items()}
        steps = None if updates is None else {name: both[side] for name, both in updates.items()}
        return recording(
            weights=weights,
            weight_gradients=gradients,
            updates=steps,
            optimizer={"type": optimizer},
            light=True,
        )

    return compared(*((call(0, n), call(1, n)) for n in (0, 1)), scripts=True)


@pytest.mark.parametrize(
    ("optimizer", "gradient_gap", "close", "far"),
    [
        ("SGD", 0.0, 5e-4, 4e-3),
        ("SGD", 2e-4, 1e-3, 0.012),
        ("SGD", 5e-3, 0.02, 0.5),
        ("Adam", 1e-6, 0.1, 0.6),
    ],
)
def test_equal_gradients_must_move_the_weights_alike(optimizer, gradient_gap, close, far):
    for gap, expected in ((close, []), (far, [("", "optimizer", "script_step")])):
        assert found(training({"w": (G / 100, moved(G, gap) / 100)}, gradient_gap, optimizer)) == expected


def test_one_small_weight_that_does_not_move_is_found_under_adam():
    small = normal(16) / 100
    result = training({"w": (G / 100, G / 100), "b": (small, small * 0)}, 1e-6, "Adam")
    assert "the moves of a.b" in result.findings[0].detail


def test_a_change_outside_the_optimizers_step_is_found():
    step = G / 100
    result = training({"w": (step, step + W * 1e-4)}, 1e-6, "Adam", updates={"w": (step, step)})
    assert result.findings[0].detail == "only side 1 changes a.w outside the optimizer's step"


def trained_then(*later):
    """One step whose updates are 1e-4 apart, and then calls of another model with each side's weights."""
    first = tuple(
        recording(weight_gradients={"w": G}, updates={"w": moved(G, n * 1e-4)}, model="Net") for n in (0, 1)
    )
    return compared(
        first,
        *(tuple(recording(weights={"w": each}, model="Average") for each in both) for both in later),
        scripts=True,
    )


def test_weights_that_first_appear_in_a_training_must_be_related():
    assert found(trained_then((W, np.flip(W))))[0] == ("a", "setup", "weights")


@pytest.mark.parametrize(("gap", "expected"), [(1e-3, []), (1e-2, [("", "setup", "script_weights")])])
def test_an_average_of_the_weights_parts_no_further_than_the_updates(gap, expected):
    assert found(trained_then((W, moved(W, gap)))) == expected
