"""Files that Keras 2 saved compute what Keras 2 computed, and run no code of their own."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import divergence
from divergence.report import advice
from divergence.sides.keras import backend_choice
from tests.conftest import needs

needs("tf_keras")
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

from tests.support.keras_zoo import ids, normal

pytestmark = pytest.mark.filterwarnings("ignore")


def bilstm():
    keras.utils.set_random_seed(0)
    given = keras.Input((12,), dtype="int32")
    x = L.Embedding(50, 8, mask_zero=True, name="embed")(given)
    x = L.Bidirectional(L.LSTM(8, recurrent_activation="hard_sigmoid", dropout=0.2), name="bilstm")(x)
    x = L.Dropout(0.5, name="drop")(L.BatchNormalization(name="norm")(tf.math.tanh(x) + x))
    return keras.Model(given, L.Dense(3, activation="softmax", name="head")(x))


def cnn():
    parts = [
        L.Conv2D(4, 3, name="conv"),
        L.BatchNormalization(name="norm"),
        L.ReLU(),
        L.Flatten(),
        L.Dense(2),
    ]
    return keras.Sequential([keras.Input((8, 8, 3)), *parts])


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "folder"])
def test_each_format_gives_keras_2s_own_result(verdict, refused, name):
    model, x = (bilstm(), ids(6, 12, 50)) if name != "folder" else (cnn(), normal(2, 8, 8, 3))
    model.save(name)
    np.save("x.npy", x)
    trust = ["--trust"] * (name == "folder")
    assert not trust or "--trust" in refused(name)
    status, report = verdict(
        "compare", name, "--input", "x.npy", "--devices", "cpu,cpu+dtype=float64", "-o", "r.h5", *trust
    )
    assert (status, report["verdict"], report["coverage"]) == (0, "rounding", 1)
    with divergence.open_trace("r.h5") as trace:
        np.testing.assert_allclose(trace.tensor(""), model.predict(x, verbose=0), rtol=1e-5)
        assert (
            trace.tensor("", side=1).dtype == np.float64 and "tf_keras" in trace.header.sides[0].environment
        )


@pytest.mark.parametrize(
    ("build", "side"), [(bilstm, "dtype=float64"), (cnn, "dtype=float64"), (cnn, "compile=on")]
)
def test_training_is_rounding_and_leaves_the_model_alone(build, side):
    model = build()
    before = model.get_weights()
    result = divergence.compare(model, devices=f"cpu,cpu+{side}", train=True, steps=2)
    assert (result.verdict, result.coverage) == ("rounding", 1), result.findings
    assert all(map(np.array_equal, before, model.get_weights()))
    assert isinstance(model.get_layer("norm").gamma, tf.Variable)


def test_keras_3_takes_a_file_only_where_it_computes_the_same(found, refused, monkeypatch):
    cnn().save("cnn.h5")
    keras.Sequential([keras.Input((3,)), L.Dense(2, activation="hard_sigmoid")]).save("hard.h5")
    assert found("compare", "cnn.h5", "--devices", "cpu,cpu+backend=torch") == ("rounding", [])
    monkeypatch.setattr(backend_choice, "is_installed", lambda package: package != "tf_keras")
    assert "hard_sigmoid" in (message := refused("hard.h5")) and "[keras2]" in message


def test_a_saved_models_traced_layer_is_refused(refused):
    class Twice(L.Layer):
        def call(self, x):
            return 2 * x

    keras.Sequential([keras.Input((3,)), L.Dense(2), Twice()]).save("folder")
    assert "Twice only as a traced graph" in refused("folder", "--trust")


def test_a_pickled_lambda_runs_only_with_trust(here, refused, found):
    keras.Sequential(
        [
            keras.Input((3,)),
            L.Dense(2),
            L.Lambda(lambda x: __import__("pathlib").Path("touched").touch() or x),
        ]
    ).save("m.h5")
    (here / "touched").unlink()
    assert "--trust" in refused("m.h5") and not (here / "touched").exists()
    assert found("compare", "m.h5", "--trust", "--devices", "cpu,cpu") == ("identical", [])


def test_a_tensorflow_function_that_is_no_arithmetic_needs_trust(refused):
    bilstm().save("m.h5")
    with h5py.File("m.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("math.tanh", "io.read_file")
    assert "calls tf.io.read_file" in refused("m.h5")


@pytest.mark.parametrize(
    "activation",
    [
        {"module": "marker", "class_name": "Anything", "config": {}, "registered_name": "Anything"},
        {"module": "builtins", "class_name": "function", "config": "print", "registered_name": "function"},
        {"module": "keras.utils", "class_name": "get_file", "config": {}, "registered_name": None},
    ],
)
def test_nothing_is_imported_or_called_because_a_file_names_it(here, refused, monkeypatch, activation):
    (here / "marker.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(here)
    cnn().save("sound.keras")
    with zipfile.ZipFile("sound.keras") as sound, zipfile.ZipFile("m.keras", "w") as changed:
        config = json.loads(sound.read("config.json"))
        config["config"]["layers"][-1]["config"]["activation"] = activation
        for name in sound.namelist():
            changed.writestr(name, json.dumps(config) if name == "config.json" else sound.read(name))
    assert "needs the custom object" in refused("m.keras") and not (here / "imported").exists()


@pytest.mark.parametrize("side", ["dtype=float64", "compile=on"])
def test_a_stateful_rnn_is_rounding_and_keeps_its_state(side):
    rnn = L.LSTM(4, stateful=True)
    result = divergence.compare(keras.Sequential([keras.Input((5, 3), 2), rnn]), devices=f"cpu,cpu+{side}")
    assert result.verdict == "rounding", result.findings
    assert not any(state.numpy().any() for state in rnn.states)


def test_augmentation_repeats_and_runs_in_float64():
    changes = [L.RandomFlip(), L.RandomContrast(0.2), L.RandomRotation(0.2)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *changes])
    assert divergence.repeat(model, runs=2, train=True).verdict == "identical"
    assert divergence.compare(model, devices="cpu,cpu+dtype=float64", train=True).verdict == "rounding"


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_constants_and_a_models_input_take_the_sides_dtype(dtype):
    given, norm = keras.Input((3,)), L.Normalization()
    norm.adapt(normal(9, 3))
    model = keras.Model(given, L.Dense(3)(norm(given)) + given)
    assert divergence.compare(model, devices=f"cpu,cpu+dtype={dtype}").verdict == "rounding"
    assert norm.mean.dtype == tf.float32


def test_the_lines_for_an_overflow_cure_a_model_that_has_predicted():
    parts = [L.Dense(8, dtype="mixed_float16"), L.LayerNormalization(dtype="mixed_float16")]
    model, x = keras.Sequential([keras.Input((6,)), *parts]), normal(4, 6) * 3
    parts[0].kernel.assign(normal(6, 8) * 2e4)
    assert not np.isfinite(model.predict(x, verbose=0)).all()
    result = divergence.compare(model, x, devices="cpu+dtype=float32,cpu", backward=False)
    exec("\n".join(advice.remedy(result, result.findings[0]).lines), {"model": model})
    assert np.isfinite(model.predict(x, verbose=0)).all()
