"""A loss that a Keras layer adds is an output of that layer and of the model."""

import numpy as np
import pytest

import divergence
from divergence.spec import Training
from tests.conftest import ROOT, needs
from tests.support.cases import answers

needs("keras")
import keras
from keras import layers as L
from keras import ops

from tests.support import keras_zoo as zoo

pytestmark = pytest.mark.filterwarnings("ignore")
X = zoo.normal(16, 6)


class Penalty(L.Layer):
    def __init__(self, term):
        super().__init__(name="penalty")
        self._term = term

    def call(self, x):
        if self._term:
            self.add_loss(self._term(x))
        return x


def around(term):
    keras.utils.set_random_seed(0)
    block = keras.Sequential([L.Dense(8, name="dense"), Penalty(term)], name="block")
    return keras.Sequential([keras.Input((6,)), block, L.Dense(2, name="head")])


def squares(x):
    return ops.mean(x * x)


def squares_with_a_steeper_gradient(x):
    return squares(x) + (squares(x) - ops.stop_gradient(squares(x)))


def places(result):
    return [(finding.layer, finding.phase) for finding in result.findings]


@pytest.mark.parametrize(
    ("term", "phase"),
    [(lambda x: squares(x) * 1.01, "forward"), (squares_with_a_steeper_gradient, "backward")],
)
def test_a_wrong_loss_is_found_in_its_layer(here, term, phase):
    for path, each in (("a.h5", squares), ("b.h5", term)):
        zoo.record((around(each), X), "train", "cpu", here / path)
    for result in (
        divergence.compare(around(term), against="a.h5"),
        divergence.compare(around(squares), against="b.h5"),
        divergence.diff("a.h5", "b.h5"),
    ):
        assert places(result) == [("block.penalty", phase)], answers(result)


def test_a_loss_that_one_side_lacks_is_no_agreement(here):
    for path, term in (("with.h5", squares), ("without.h5", None)):
        zoo.record((around(term), X), "train", "cpu", here / path)
    for result in (
        divergence.compare(around(None), against="with.h5"),
        divergence.diff("without.h5", "with.h5"),
    ):
        assert places(result) == [("block.penalty", "backward")], answers(result)
    result = divergence.compare(around(squares), against="without.h5")
    assert result.verdict == "inconclusive" and "added loss 0" in str(result.unchecked)


@pytest.mark.parametrize("backward", [False, True])
def test_a_loss_that_overflows_is_found_though_the_predictions_agree(backward):
    model = around(lambda x: ops.sum(ops.square(x * 100)))
    result = divergence.compare(model, X, devices="cpu,cpu+dtype=float16", backward=backward)
    first = result.findings[0]
    assert (first.layer, first.cause, first.side) == ("block.penalty", "overflow", 1)
    assert first.tensor == "its output added loss 0"
    assert [(o.name, bool(o.difference.nonfinite)) for o in result.outputs] == [
        ("output", False),
        ("added loss 0", True),
    ]


def test_two_models_are_held_to_the_same_losses():
    assert divergence.compare(around(squares), X, other=around(squares)).exit_status == 0
    for train, status in ((False, 0), (True, 2)):  # an export has none
        assert divergence.compare(around(squares), X, other=around(None), train=train).exit_status == status
    result = divergence.compare(around(squares), X, other=around(lambda x: 2 * squares(x)))
    assert places(result) == [("block.penalty", "forward")]


@pytest.mark.parametrize("side", ["dtype=float16", "autocast=bfloat16"])
def test_healthy_losses_are_rounding_in_sixteen_bits(side):
    result = divergence.compare(*zoo.autoencoder(), devices=f"cpu,cpu+{side}", train=True)
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)


def test_a_trace_holds_kerass_own_losses_and_the_model_keeps_them(here):
    model, x = zoo.autoencoder()
    model(x)
    before = model.losses
    zoo.record((model, x), "eval", "cpu", here / "a.h5")
    with divergence.open_trace("a.h5") as trace:
        outputs = trace.recording(trace.keys[0]).outputs()
        recorded = [trace.get(e.tensor).values() for e in outputs if e.path.startswith("added loss")]
    assert sorted(recorded) == sorted(map(ops.convert_to_numpy, before)) and len(recorded) == 4
    assert list(map(id, model.losses)) == list(map(id, before))


def test_a_training_adds_them_to_its_loss_as_fit_does():
    model, y = around(squares), zoo.normal(16, 2, seed=1)
    steps = Training(3, "sgd", 0.1, "mse")
    result = divergence.compare(model, (X, y), devices="cpu,cpu+dtype=float64", train=True, steps=steps)
    assert result.verdict == "rounding", answers(result)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    own = [model.fit(X, y, shuffle=False, verbose=0).history["loss"][0] for _ in range(3)]
    np.testing.assert_allclose(result.curves.losses[0], own, rtol=1e-4)


def test_a_scripts_training_guides_the_model(here):
    model = around(squares)
    model.compile("sgd", "mse")
    with divergence.record("a.h5"):
        model.train_on_batch(X, X[:, :2])
    assert divergence.compare(around(squares), against="a.h5").exit_status == 0


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="there, Keras drops a cell's losses")
@pytest.mark.parametrize(("train", "status"), [(False, 0), (True, 2)])
def test_a_loss_from_inside_a_loop_is_listed_and_blocks_agreement_in_train_mode(train, status):
    class Cell(L.SimpleRNNCell):
        def call(self, x, states, training=False):
            self.add_loss(squares(x))
            return super().call(x, states)

    model = keras.Sequential([keras.Input((3, 2)), L.RNN(Cell(4))])
    side = "compile=on" if keras.backend.backend() == "tensorflow" else "dtype=float64"
    result = divergence.compare(model, devices=f"cpu,cpu+{side}", train=train)
    assert result.exit_status == status and "some added losses" in [item.what for item in result.unchecked]


def without_added_losses(kind):
    """A trace of `zoo.regularised`, from a release that did not record them."""
    return ROOT / "tests" / "fixtures" / f"v2-keras-{kind}.h5"


@pytest.mark.parametrize("kind", ["record", "steps", "script"])
def test_an_older_trace_still_guides_the_model(kind):
    result = divergence.compare(zoo.regularised()[0], against=without_added_losses(kind))
    assert result.exit_status == 0, answers(result)
    assert "the added losses" in [item.what for item in result.unchecked]


def test_a_diff_with_an_older_trace_gives_no_finding(here):
    model, x = zoo.regularised()
    zoo.record((model, x), "train", "cpu", here / "record.h5")
    with pytest.raises(divergence.DivergenceError, match="did not record added losses"):
        divergence.diff("record.h5", without_added_losses("record"))
    model.compile("sgd", "mse")
    with divergence.record("script.h5"):
        model.train_on_batch(x, x[:, :2])
    result = divergence.diff(without_added_losses("script"), "script.h5")
    assert not result.findings and "added loss 0" in str(result.unchecked)
