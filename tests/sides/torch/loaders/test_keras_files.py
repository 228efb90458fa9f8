"""Keras models, under their Keras layer names."""

import os

import pytest
import torch

import divergence
from divergence.errors import DivergenceError
from divergence.sides.torch import loaders
from divergence.spec import Source
from tests.support import faults

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def keras(here):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    return keras


def emotions(keras, masked=False):
    layers = keras.layers
    return keras.Sequential([
        keras.Input((6,)),
        layers.Embedding(20, 5, mask_zero=masked, name="words"),
        layers.Bidirectional(layers.LSTM(4), name="context"),
        layers.Dropout(0.3, name="drop", seed=1),
        layers.BatchNormalization(name="norm"),
        layers.Dense(3, activation="sigmoid", name="emotions"),
    ])  # fmt: skip


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_both_formats_give_the_same_bits_and_the_same_layer(keras, verdict, suffix):
    model = emotions(keras)
    model.save(f"model.{suffix}")
    os.rename(f"model.{suffix}", "model.pt")
    subject = loaders.load(Source("model.pt"))
    (ids,) = subject.batch[0]
    assert list(subject.layers) == ["", "words", "context", "drop", "norm", "emotions"]
    assert "context.forward_lstm.lstm_cell.kernel" in subject.cells
    assert ids.shape == (4, 6) and torch.equal(subject.model(ids), model(ids))
    for op, phase in (("sigmoid", "forward"), ("sigmoid_backward", "backward")):
        with faults.planted(op, faults.scaled(1.001), lambda x, *_: x.shape[-1] == 3):
            status, report = verdict("compare", "model.pt", "--devices", faults.PAIR)
        found = [(f["layer"], f["pass"], f["cause"], f["side"]) for f in report["findings"]]
        assert (status, found) == (1, [("emotions", phase, "kernel", 1)])


def test_a_live_masked_model_trains_and_is_left_alone(keras):
    model = emotions(keras, masked=True)
    before = [variable.numpy().copy() for variable in model.variables]
    ids = torch.tensor([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 9]])
    result = divergence.compare(model, ids, devices=faults.PAIR, train=True, steps=2)
    assert result.verdict in ("identical", "rounding") and result.coverage == 1
    assert all((a == b.numpy()).all() for a, b in zip(before, model.variables))
    subject = loaders.from_objects(model, ids)
    assert not torch.equal(subject.model.train()(ids), subject.model.eval()(ids))


def test_a_dtype_that_keras_would_ignore_is_refused(keras):
    emotions(keras).save("model.keras")
    with pytest.raises(DivergenceError, match="own dtype policy"):
        divergence.compare("model.keras", devices="cpu,cpu+dtype=float64")


def test_several_inputs_and_nested_models(keras, verdict):
    picture, extra = keras.Input((8, 8, 3), name="picture"), keras.Input((2,), name="extra")
    trunk = keras.Sequential([keras.layers.Conv2D(2, 3, name="conv"), keras.layers.Flatten()], name="trunk")
    joined = keras.layers.Concatenate()([trunk(picture), extra])
    keras.Model({"picture": picture, "extra": extra}, keras.layers.Dense(2)(joined)).save("model.keras")
    torch.save({"picture": torch.randn(2, 8, 8, 3), "extra": torch.randn(2, 2)}, "batch.pt")
    for words in ([], ["--input", "batch.pt"]):
        with faults.planted("convolution", faults.scaled(1.001)):
            _, report = verdict("compare", "model.keras", "--devices", faults.PAIR, *words)
        assert [finding["layer"] for finding in report["findings"]] == ["trunk.conv"]


CUSTOM = """
import keras
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
def build():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="dense"), Double(name="double")])
"""


def test_custom_layers_and_bare_weights_take_the_users_code(keras, here, refused):
    (here / "custom.py").write_text(CUSTOM)
    model, x = loaders.resolve("custom.py:build")(), torch.randn(2, 3)
    for name in ("model.keras", "model.h5"):
        model.save(name)
        assert "custom object Double" in refused(name)
    model.save_weights("model.weights.h5")
    assert "holds only weights" in refused("model.weights.h5")
    for name in ("model.keras", "model.h5", "model.weights.h5"):
        assert torch.equal(loaders.load(Source(name, "custom.py")).model(x), model(x))


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_needs_trust(keras, refused, name):
    keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: x * 2, output_shape=(3,))]).save(name)
    assert "--trust" in refused(name)
    assert loaders.load(Source(name, trust=True)).model(torch.ones(1, 3)).tolist() == [[2, 2, 2]]
