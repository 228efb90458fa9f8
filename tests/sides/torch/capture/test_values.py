"""Results that are not float tensors."""

import enum
import threading
from collections import deque

import numpy as np
import pytest

import divergence
from tests.support import zoo
from tests.support.cases import places
from tests.support.faults import PAIR, faulty
from tests.support.ways import WAYS, compared


class Slotted:
    __slots__ = ("scores",)

    def __init__(self, scores):
        self.scores = scores


Mood = enum.Enum("Mood", "good bad")
RESULTS = {
    "array": lambda y, wrong: y.detach().numpy() * (1 + wrong),
    "read-only array": lambda y, wrong: np.broadcast_to(y.detach().numpy()[0, 0] + wrong, (3, 32)),
    "float": lambda y, wrong: y.square().mean().item() + wrong,
    "list of floats": lambda y, wrong: (y[0, 0] + wrong).tolist(),
    "int": lambda y, wrong: len(y) + wrong,
    "text": lambda y, wrong: "dog" if wrong else "cat",
    "array of text": lambda y, wrong: np.array(["cat", "dog" if wrong else "cow"]),
    "enum": lambda y, wrong: Mood.bad if wrong else Mood.good,
    "set": lambda y, wrong: {"a", "b", wrong},
    "deque": lambda y, wrong: deque([y * (1 + wrong)]),
    "slots": lambda y, wrong: Slotted(y * (1 + wrong)),
    "bool tensor": lambda y, wrong: y > 0.3 * wrong,
    "key like an effect": lambda y, wrong: {"@state.x": y.detach() + wrong},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_of_any_kind_is_compared(name, way, tmp_path):
    healthy = compared(way, tmp_path, zoo.ending_in(lambda self, y: (y, RESULTS[name](y, False))))
    assert (healthy.exit_status, healthy.coverage) == (0, 1.0)
    broken = compared(way, tmp_path, zoo.ending_in(lambda self, y: (y, RESULTS[name](y, faulty()))))
    assert broken.exit_status != 0
    if "diff" not in way:
        assert places(broken) == [("last", "forward")]


def test_a_result_that_cannot_be_compared_is_named():
    result = divergence.compare(*zoo.ending_in(lambda self, y: (y, threading.Lock())), devices="cpu,cpu")
    assert result.verdict == "inconclusive" and "lock cannot be compared" in result.unchecked[0].reason


def test_a_result_may_name_its_own_side():
    model, x = zoo.ending_in(lambda self, y: (y, y.dtype, str(y.dtype), y.device))
    assert divergence.compare(model, x, devices="cpu,cpu+dtype=float64").exit_status == 0


def test_a_wrong_float_is_blamed_on_the_layer_that_made_it_and_not_on_its_user():
    peak = zoo.Net(lambda self, x: x.abs().max().item() * (1 + faulty()))
    result = divergence.compare(*zoo.around(lambda self, x: x / self.peak(x), peak=peak), devices=PAIR)
    assert places(result) == [("middle.peak", "forward")]


def test_a_float_that_is_handed_to_a_layer_may_differ_by_rounding():
    divide = zoo.Net(lambda self, x, by: x / by)
    model, x = zoo.around(lambda self, x: self.divide(x, x.std().item()), divide=divide)
    assert divergence.compare(model, x, devices="cpu,cpu+dtype=float64").verdict == "rounding"


def test_text_that_a_model_returns_is_not_stored(tmp_path):
    divergence.compare(
        *zoo.ending_in(lambda self, y: (y, "my diary")), devices=PAIR, output=tmp_path / "r.h5"
    )
    with divergence.open_trace(tmp_path / "r.h5") as trace:
        assert b"diary" not in trace.tensor("last", path="1").tobytes()
