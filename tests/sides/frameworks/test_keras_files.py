"""Keras 3 files and batches, as people save them."""

import os

import numpy as np
import pytest
import torch

import divergence
from divergence.sides.loading.code import resolve
from tests.conftest import needs

needs("keras")
import keras
from keras import layers as L

from tests.support import keras_zoo as zoo

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def outputs(verdict):
    """What a saved model gives under `record`."""

    def run(*words):
        assert verdict("record", *words, "-o", "a.h5")[0] == 0
        with divergence.open_trace("a.h5") as trace:
            return [trace.get(entry.tensor).values() for entry in trace.recording(trace.keys[0]).outputs()]

    return run


def predicted(model, x):
    return keras.ops.convert_to_numpy(keras.tree.flatten(model(x))[0])


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_both_formats_give_the_models_own_bits_whatever_their_name(outputs, suffix):
    model, x = zoo.bilstm()
    model.save(f"model.{suffix}")
    os.rename(f"model.{suffix}", "model.pt")
    np.save("x.npy", x)
    assert np.array_equal(outputs("model.pt", "--input", "x.npy")[0], predicted(model, x))
    assert outputs("model.pt")[0].shape == (4, 4) and outputs("model.pt", "--shape", "2,12")[0].shape == (
        2,
        4,
    )


def test_a_batch_in_any_form_gives_the_same_bits(outputs, refused):
    model, x = zoo.two_towers()
    model.save("model.keras")
    np.savez(
        "named.npz", right=x["right"].astype(">f8"), left=np.asfortranarray(x["left"]), labels=np.ones(5)
    )
    np.savez("placed.npz", x["left"], x["right"], np.ones(5))
    torch.save({name: torch.tensor(array) for name, array in x.items()}, "batch.pt")
    for name in ("named.npz", "placed.npz", "batch.pt"):
        assert np.array_equal(outputs("model.keras", "--input", name)[0], predicted(model, x))
    np.savez("other.npz", a=x["left"], b=x["right"])
    assert "left, right" in refused("model.keras", "--input", "other.npz")
    np.savez("narrow.npz", x["left"][:, :2], x["right"])
    assert "(5, 2)" in refused("model.keras", "--input", "narrow.npz")


CUSTOM = """
import keras
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
def build():
    return keras.Sequential([keras.layers.Dense(2, name="dense"), Double(name="double")])
"""


def test_custom_layers_and_bare_weights_take_the_users_code(here, outputs, refused):
    (here / "custom.py").write_text(CUSTOM)
    model, x = resolve("custom.py:build")(), zoo.normal(2, 3)
    wanted = predicted(model, x)
    np.save("x.npy", x)
    for name in ("model.keras", "model.h5"):
        model.save(name)
        assert "custom object Double" in refused(name)
    model.save_weights("model.weights.h5")
    assert "holds only weights" in refused("model.weights.h5")
    assert "declares no inputs" in refused("custom.py:build")
    for name in ("model.keras", "model.h5", "model.weights.h5"):
        assert np.array_equal(outputs(name, "--model", "custom.py", "--input", "x.npy")[0], wanted)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_needs_trust(refused, outputs, name):
    keras.Sequential([keras.Input((3,)), L.Dense(2), L.Lambda(lambda x: x * 0 + 2, output_shape=(2,))]).save(
        name
    )
    assert "--trust" in refused(name)
    assert outputs(name, "--trust")[0].tolist() == [[2, 2]] * 4


WITH_TF = """
import keras, tensorflow as tf
class Pool(keras.layers.Layer):
    def build(self, shape):
        self.query = self.add_weight((shape[-1], 1), name="query")
    def call(self, x, training=False):
        weights = tf.nn.softmax(tf.matmul(tf.nn.dropout(x, 0.3) if training else x, self.query), 1)
        noise = tf.random.normal([tf.shape(x)[0], 1], dtype=x.dtype) if training else 0
        return tf.reduce_sum(weights * x, 1) + noise
"""


def test_text_and_layers_written_with_tensorflow(here, outputs, found, refused):
    needs("tensorflow")
    (here / "pool.py").write_text(WITH_TF)
    words, texts = L.TextVectorization(output_sequence_length=5), ["a fine film", "très lent", ""]
    words.adapt(texts)
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), words, L.Embedding(9, 4), resolve("pool.py:Pool")()]
    )
    model.save("model.keras")
    np.save("texts.npy", np.array(texts))
    named = ("model.keras", "--model", "pool.py")
    wanted = model.predict(keras.ops.convert_to_tensor(texts)[:, None], verbose=0)
    np.testing.assert_allclose(outputs(*named, "--input", "texts.npy")[0], wanted, atol=1e-7)
    np.testing.assert_allclose(outputs(*named, "--text", texts[1])[0], wanted[1:2], atol=1e-7)
    assert found("compare", *named, "--train", "--devices", "cpu,cpu+dtype=float64") == ("rounding", [])
    assert "backend=tensorflow" in refused(*named, devices="cpu,cpu+backend=torch")


def test_an_exported_saved_model_is_refused_with_the_reason(refused):
    needs("tensorflow")
    zoo.cancelling()[0].export("exported", verbose=False)
    assert "no layers to compare" in refused("exported")
    assert "Name the folder" in refused("exported/saved_model.pb")
