"""Recording a Keras script leaves its files, logs and counters as they would be alone."""

import argparse
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import divergence
from tests.conftest import needs

needs("keras")
import keras
from keras import layers as L

from tests.support import keras_zoo as zoo

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = zoo.normal(4, 3), zoo.normal(4, 2, seed=1)
LOG, OPTIONS, CALLS = logging.getLogger("layers"), argparse.Namespace(scale=2.0, seen=[]), 0


def model_with(layer, loss="mse", seed=0):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), L.Dense(4, name="a"), layer, L.Dense(2, name="b")])
    model.compile("sgd", loss, run_eagerly=True)
    return model


def use(model):
    model(X)
    model.predict(X, verbose=0)
    model.train_on_batch(X, Y)


def append_a_line(x):
    with open("log.txt", "a") as file:
        file.write("called\n")
    return x


class Does(L.Layer):
    def __init__(self, action):
        super().__init__(name="does")
        self.action = action

    def call(self, x):
        self.report()
        return x * 2

    def report(self):
        self.action("called")

    def compute_output_shape(self, shape):
        return shape


def loss_that_writes(y, predicted):
    return append_a_line(keras.ops.mean((y - predicted) ** 2))


WRITERS = {
    "lambda": lambda _: model_with(L.Lambda(append_a_line, name="does")),
    "activation": lambda _: model_with(L.Dense(4, append_a_line, name="does")),
    "loss": lambda _: model_with(L.ReLU(name="does"), loss_that_writes),
    "held file": lambda file: model_with(Does(file.write)),
    "print": lambda _: model_with(Does(print)),
    "logging": lambda _: model_with(Does(lambda text: LOG.warning(text))),
    "path": lambda _: model_with(Does(lambda text: Path("last.txt").write_text(text))),
    "numpy": lambda _: model_with(Does(lambda _: np.savetxt("last.txt", [1]))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_model_that_writes_is_not_run_again_and_the_trace_says_so(here, name, capsys, caplog):
    def written():
        files = {path.name: path.read_text() for path in here.glob("*.txt")}
        for path in here.glob("*.txt"):
            path.unlink()
        messages = list(caplog.messages)
        caplog.clear()
        return files, capsys.readouterr().out, messages

    with open("held.txt", "w") as file:
        use(WRITERS[name](file))
    alone = written()
    with open("held.txt", "w") as file, divergence.record("a.h5") as recorded:
        use(WRITERS[name](file))
    assert written() == alone != ({"held.txt": ""}, "", [])
    assert any("not run again" in item.reason for item in recorded.result.unchecked)
    assert divergence.diff("a.h5", "a.h5").verdict == "identical"


@pytest.mark.parametrize(
    ("seed", "scale", "wanted"), [(0, 1, []), (1, 1, ["weights"]), (0, 255, ["inputs"])], ids=str
)
def test_a_model_that_is_not_run_again_is_still_compared(here, seed, scale, wanted):
    with divergence.record("a.h5"):
        model_with(Does(print)).predict(X, verbose=0)
    with divergence.record("b.h5"):
        model_with(Does(print), seed=seed).predict(X * scale, verbose=0)
    result = divergence.diff("a.h5", "b.h5")
    assert (sorted({f.cause for f in result.findings}), result.exit_status) == (wanted, bool(wanted))


def test_a_result_that_differs_in_such_a_model_is_no_agreement(here):
    for path, factor in (("a.h5", 1.0), ("b.h5", 1.1)):
        with divergence.record(path):
            model_with(L.Lambda(lambda x: append_a_line(x) * factor, name="does"))(X)  # noqa: B023
    assert divergence.diff("a.h5", "b.h5").exit_status != 0


@dataclass
class Settings:
    shift: float = 1.0


class Counts(L.Layer):
    made = 0

    def __init__(self):
        super().__init__(name="counts")
        LOG.debug("a constructor is not run again, so it may write")
        self.settings = Settings()
        self.shapes, self.sizes = [], np.zeros(1)

    def call(self, x):
        global CALLS
        CALLS += 1
        Counts.made += 1
        self.shapes.append(tuple(x.shape))
        self.sizes[0] += 1
        OPTIONS.seen.append(len(x.shape))
        return x * OPTIONS.scale + self.settings.shift


def test_counters_and_lists_are_put_back_and_every_layer_is_checked(here):
    def counted():
        global CALLS
        CALLS, Counts.made, OPTIONS.seen = 0, 0, []
        use(model_with(layer := Counts()))
        return layer

    def counts(layer):
        return CALLS, Counts.made, len(OPTIONS.seen), len(layer.shapes), layer.sizes[0]

    alone = counts(counted())
    with divergence.record("a.h5") as recorded:
        layer = counted()
    assert counts(layer) == alone and recorded.result.coverage == 1


def test_a_metric_outside_the_model_is_put_back(here):
    total = keras.metrics.Sum()
    model = model_with(Does(lambda _: total.update_state(1.0)))
    total.reset_state()
    with divergence.record("a.h5") as recorded:
        model(X)
    assert (float(total.result()), recorded.result.coverage) == (1, 1)


def test_an_iterator_is_not_advanced(here):
    numbers = itertools.count()
    model = model_with(Does(lambda _: next(numbers)))
    before = next(numbers)
    with divergence.record("a.h5"):
        model(X)
    assert next(numbers) == before + 2


def test_a_file_that_is_opened_after_the_call_stops_the_checks(here):
    files = []
    model = model_with(Does(lambda text: [file.writelines([text]) for file in files]))
    with open("late.txt", "w") as file, divergence.record("a.h5") as recorded:
        model(X)
        files.append(file)
    assert (here / "late.txt").read_text() == "" and "not run again" in str(recorded.result.notes)


@pytest.mark.parametrize("name", ["transformer", "noisy", "cancelling", "frozen_base"])
def test_layers_of_the_users_own_that_only_compute_are_checked(here, name):
    model, x = zoo.MODELS[name]()
    with divergence.record("a.h5") as recorded:
        model(x)
    assert (recorded.result.coverage, recorded.result.unchecked) == (1, [])
