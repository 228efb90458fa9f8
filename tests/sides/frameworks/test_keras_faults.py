"""Faults in Keras models are placed, with the side, the cause and a fix in the back end's words."""

import numpy as np
import pytest

import divergence
from divergence.fixes import python_lines
from divergence.report import advice
from divergence.sides.patching import patched
from tests.conftest import needs

needs("tensorflow")
import keras
import tensorflow as tf
from keras import layers as L

from tests.support import keras_zoo as zoo

pytestmark = pytest.mark.filterwarnings("ignore")
PAIR = "cpu,cpu+tf32=off"  # on a CPU the flag does nothing, so it can stand for a faulty device


def places(result):
    return [(f.layer, f.call, f.phase, f.cause, f.side) for f in result.findings]


def spoiled(layer, change):
    """The layer's class, with `change` made to its float32 results while the flag is off."""
    real = type(layer).call

    def faulty(self, inputs, *args, **kwargs):
        result = real(self, inputs, *args, **kwargs)
        is_faulty = not tf.config.experimental.tensor_float_32_execution_enabled()
        return change(result) if self is layer and is_faulty and result.dtype == "float32" else result

    return patched(type(layer), "call", faulty)


def gradient_times(factor):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda gradient: gradient * factor))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("bilstm", "bilstm"), ("cnn", "conv"), ("transformer", "block1.dense"), ("noisy", "gru")],
)
@pytest.mark.parametrize(
    ("phase", "change"), [("forward", lambda y: y * 1.0002), ("backward", gradient_times(1.0002))]
)
def test_a_slight_fault_is_placed_alone(name, layer, phase, change, tmp_path):
    model, x = zoo.MODELS[name]()
    target = model.blocks[1].dense if "." in layer else model.get_layer(layer)
    with spoiled(target, change):
        result = divergence.compare(model, x, devices=PAIR, train=True)
        for side, path in (("cpu", "a.h5"), ("cpu+tf32=off", "b.h5")):
            zoo.record((model, x), "train", side, tmp_path / path)
    stored = [
        divergence.compare(model, against=tmp_path / "b.h5"),
        divergence.diff(tmp_path / "a.h5", tmp_path / "b.h5"),
    ]
    assert places(result) == places(stored[1]) == [(layer, 0, phase, "kernel", 1)]
    assert places(stored[0]) == [(layer, 0, phase, "kernel", 0)]
    assert result.findings[0].confirmed


def test_a_fault_in_a_models_own_code_is_the_models():
    model, x = zoo.transformer()
    with spoiled(model.blocks[0], lambda y: y * 1.0002):
        assert places(divergence.compare(model, x, devices=PAIR)) == [("block0", 0, "forward", "kernel", 1)]


def test_a_fault_stands_out_of_a_layers_own_cancellation():
    model, x = zoo.cancelling()
    with spoiled(model.get_layer("spread"), lambda y: y * 1.2):
        assert places(divergence.compare(model, x, devices=PAIR)) == [("spread", 0, "forward", "kernel", 1)]


def test_back_ends_that_define_a_layer_differently_blame_neither(here, verdict):
    parts = [
        L.Conv2D(4, 3, name="conv"),
        L.UpSampling2D(2, interpolation="bicubic", name="up"),
        L.Conv2D(2, 1),
    ]
    keras.Sequential([keras.Input((8, 8, 3)), *parts]).save("model.keras")
    status, report = verdict("compare", "model.keras", "--devices", "cpu,cpu+backend=torch")
    (finding,) = report["findings"]
    assert (status, finding["layer"], finding["cause"], finding["side"]) == (1, "up", "code", None)
    assert "back ends define this layer differently" in finding["remedy"]["text"]


def test_an_overflow_gets_lines_that_cure_the_users_own_model():
    def build(policy):
        parts = [L.Dense(8, name="wide", dtype=policy), L.LayerNormalization(name="norm", dtype=policy)]
        model = keras.Sequential([keras.Input((6,)), *parts, L.Dense(2, name="head", dtype=policy)])
        model.get_layer("wide").kernel.assign(zoo.normal(6, 8) * 2e4)
        model.get_layer("head").kernel.assign(zoo.normal(8, 2))
        return model

    x, own = zoo.normal(4, 6) * 3, build("mixed_float16")
    result = divergence.compare(build("float32"), x, devices="cpu,cpu+autocast=float16", backward=False)
    assert places(result)[0] == ("wide", 0, "forward", "overflow", 1)
    assert not np.isfinite(own.predict(x, verbose=0)).all()
    exec("\n".join(advice.remedy(result, result.findings[0]).lines), {"model": own})
    np.testing.assert_allclose(own.predict(x, verbose=0), build("float32")(x), atol=0.02)


def test_tensorflows_switches_are_real_calls():
    try:
        exec("\n".join(python_lines("tf32=off", "cuda", "tensorflow")), {})
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)


RACY = """
import os, keras, tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

class Racy(keras.layers.Layer):
    def call(self, x):
        return x if is_op_determinism_enabled() else x * (1 + 1e-6 * int.from_bytes(os.urandom(2), "big"))

def build():
    parts = [keras.layers.Dense(8), keras.layers.Dropout(0.5), Racy(name="racy"), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *parts])
"""


def test_repeat_finds_the_layer_and_tries_tensorflows_switch(here, verdict):
    (here / "racy.py").write_text(RACY)
    status, report = verdict("repeat", "racy.py:build", "--runs", "2", "--train", "--no-backward")
    (finding,) = report["findings"]
    assert (status, finding["layer"], finding["cause"]) == (1, "racy", "nondeterministic")
    assert any("enable_op_determinism()" in line for line in finding["remedy"]["python"])


def test_repeat_is_quiet_on_dropout_and_finds_it_in_eval_mode():
    assert divergence.repeat(*zoo.noisy(), runs=2, train=True).verdict == "identical"
    given = keras.Input((6,))
    model = keras.Model(given, L.Lambda(lambda x: tf.nn.dropout(x, 0.5), name="drop")(L.Dense(9)(given)))
    assert places(divergence.repeat(model, runs=2)) == [("drop", 0, "forward", "random", None)]


def test_other_weights_another_option_and_another_vocabulary_are_named(tmp_path):
    def build(words="a b c", epsilon=1e-3, shift=0.0):
        model = keras.Sequential([
            keras.Input((1,), dtype="string"),
            L.TextVectorization(vocabulary=words.split(), output_sequence_length=4, name="words"),
            L.Embedding(5, 4, name="embed"),
            L.LayerNormalization(epsilon=epsilon, name="norm"),
        ])  # fmt: skip
        model.get_layer("embed").embeddings.assign(zoo.normal(5, 4) + shift)
        return model

    zoo.record((build(), ["a b é", "c c"]), "eval", "cpu", tmp_path / "a.h5")
    for change, wanted in [
        ({}, []),
        ({"shift": 1.0}, [("embed", "weights")]),
        ({"epsilon": 1e-1}, [("norm", "code")]),
        ({"words": "c a b"}, [("words", "weights")]),
    ]:
        result = divergence.compare(build(**change), against=tmp_path / "a.h5")
        assert [(f.layer, f.cause) for f in result.findings] == wanted and result.exit_status == bool(wanted)
    assert "same words seem to be in another order" in result.findings[0].detail
    assert (
        "different words" in divergence.compare(build("a b d"), against=tmp_path / "a.h5").findings[0].detail
    )


def test_statistics_from_other_data_are_called_that(tmp_path):
    def adapted(seed):
        norm = L.Normalization(name="norm")
        norm.adapt(zoo.normal(9, 3, seed=seed))
        return keras.Sequential([keras.Input((3,)), norm])

    zoo.record((adapted(0), zoo.normal(4, 3)), "eval", "cpu", tmp_path / "a.h5")
    (finding,) = divergence.compare(adapted(1), against=tmp_path / "a.h5").findings
    assert (finding.layer, finding.cause) == ("norm", "weights") and "from other data" in finding.detail


def test_an_id_outside_the_table_is_explained_where_xla_hides_it():
    model, x = zoo.bilstm()
    x[0, 0] = 50
    with pytest.raises(divergence.DivergenceError, match=r"(?s)Layer 'embed'.*outside the embedding's table"):
        divergence.compare(model, x, devices="cpu,cpu+compile=on")
