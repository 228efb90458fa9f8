"""`run`, and the API's `record`, on code that calls Keras models by itself."""

import os
import subprocess
import sys
from contextlib import suppress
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
SCRIPT = Path(__file__).with_name("keras_script.py")
EVERY_KERAS = pytest.mark.parametrize(
    ("package", "backend"),
    [("keras", "tensorflow"), ("keras", "jax"), ("keras", "torch"), ("tf_keras", "tensorflow")],
)


@EVERY_KERAS
def test_a_script_gives_the_same_bits_as_alone_and_is_seen_layer_by_layer(shell, package, backend):
    needs(package, backend)
    variables = {**os.environ, "KERAS_BACKEND": backend}
    alone = subprocess.run([sys.executable, SCRIPT, package], capture_output=True, text=True, env=variables)
    watched = shell("run", "-o", "a.h5", SCRIPT, package, KERAS_BACKEND=backend)
    assert watched.returncode == 0 and len(alone.stdout) > 64, watched.stderr
    assert watched.stdout.startswith(alone.stdout)
    with divergence.open_trace("a.h5") as trace:
        recordings = [trace.recording(key) for key in sorted(trace.keys)]
        assert trace.header.sides[0].backend == backend and not trace.header.gaps
    assert [recording.backward for recording in recordings] == [False, True, True, True, False]
    assert [call.layer for call in recordings[1].calls] == ["", "embed", "mean", "norm", "drop", "head"]
    assert all(call.checked for call in recordings[1].calls) and len(recordings[1].role("update")) == 5
    assert not any("seed" in entry.path for entry in recordings[0].role("state"))
    assert divergence.diff("a.h5", "a.h5").verdict == "identical"


@EVERY_KERAS
def test_state_seeds_and_unbuilt_models_give_the_same_bits_as_alone(here, package, backend):
    needs(package, backend)
    variables = {**os.environ, "KERAS_BACKEND": backend}
    command = [sys.executable, SCRIPT.with_name("keras_habits.py"), package]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.stdout == "done\n", done.stdout or done.stderr


def fitted(path, rate=0.01, labels=0, loss="mse", seed=0, scale=1.0):
    keras.utils.set_random_seed(seed)
    parts = [L.Dense(8, "tanh", name="a"), L.Dropout(0.2, name="drop"), L.Dense(2, name="b")]
    model = keras.Sequential(parts)
    if seed:
        model.build((None, 5))
        model.set_weights(fitted(None).get_weights())
        keras.utils.set_random_seed(seed)  # on torch, dropout draws from the global generator
    if path is None:
        model.build((None, 5))
        return model
    model.compile(keras.optimizers.SGD(rate), loss, run_eagerly=True)
    with divergence.record(path, steps=2):
        model.fit(
            zoo.normal(8, 5) * scale, zoo.normal(8, 2, seed=labels), batch_size=4, shuffle=False, verbose=0
        )
    return model


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({}, None),
        ({"rate": 0.02}, ("", "optimizer", "code")),
        ({"labels": 1}, ("", "setup", "inputs")),
        ({"scale": 255.0}, ("", "setup", "inputs")),
        ({"loss": "mae"}, ("", "backward", "inputs")),
        ({"seed": 1}, ("drop", "forward", "random")),
    ],
)
def test_what_two_trainings_do_differently_is_named(here, change, wanted):
    fitted("a.h5")
    fitted("b.h5", **change)
    result = divergence.diff("a.h5", "b.h5")
    assert next(((f.layer, f.phase, f.cause) for f in result.findings), None) == wanted
    assert result.exit_status == bool(wanted)


@pytest.mark.parametrize("noise_shape", [None, (None, 1, 1, None)])
def test_the_recorded_dropout_is_the_scripts_own(here, noise_shape):
    parts = [L.Permute((3, 1, 2)), L.Dropout(0.5, noise_shape), L.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4, 5, 6)), *parts])
    with divergence.record("a.h5"):
        dropped = keras.ops.convert_to_numpy(model(zoo.normal(3, 4, 5, 6), training=True))
    with divergence.open_trace("a.h5") as trace:
        np.testing.assert_allclose(trace.tensor(""), dropped, rtol=1e-6)


def test_a_direct_call_in_the_wrong_mode_is_named(here):
    model, x = zoo.cnn()
    for path, training in (("a.h5", False), ("b.h5", True)):
        with divergence.record(path):
            model(x, training=training)
    first = divergence.diff("a.h5", "b.h5").findings[0]
    assert (first.layer, first.cause) == ("norm", "mode")


def test_a_loop_of_the_users_own_shows_its_optimizer_and_keeps_its_losses(here):
    needs("tensorflow")
    import tensorflow as tf

    def train(path, rate):
        keras.utils.set_random_seed(0)
        (model, x), optimizer = zoo.noisy(), keras.optimizers.SGD(rate)
        with divergence.record(path, steps=2):
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(model(x) ** 2) + model.losses[0]
                optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    for path, rate in (("a.h5", 0.1), ("b.h5", 0.1), ("c.h5", 0.2)):
        train(path, rate)
    same = divergence.diff("a.h5", "b.h5")
    assert same.verdict == "identical" and any(item.what == "the backward pass" for item in same.unchecked)
    assert [(f.phase, f.cause) for f in divergence.diff("a.h5", "c.h5").findings] == [("optimizer", "code")]


def test_a_compiled_step_that_computes_something_else_blocks_agreement(here):
    needs("tensorflow")
    import tensorflow as tf

    twice_in_a_graph = L.Lambda(lambda x: x if tf.executing_eagerly() else 2 * x)
    model = keras.Sequential([keras.Input((3,)), L.Dense(2), twice_in_a_graph])
    with divergence.record("a.h5"):
        model.predict(np.ones((2, 3)), verbose=0)
    result = divergence.diff("a.h5", "a.h5")
    assert result.verdict == "inconclusive" and "as the script ran it" in str(result.unchecked)


def test_several_batches_in_a_step_are_refused_with_the_remedy(here):
    model, x = zoo.cancelling()
    model.compile(steps_per_execution=2)
    with pytest.raises(divergence.DivergenceError, match="steps_per_execution=1"), divergence.record("a.h5"):
        model.predict(x, batch_size=2, verbose=0)


def test_a_scripts_trace_guides_the_saved_model(here):
    model, x = zoo.bilstm()
    with divergence.record("a.h5"):
        model.predict(x, verbose=0)
    result = divergence.compare(model, against="a.h5", device="cpu+dtype=float64")
    assert (result.verdict, result.coverage) == ("rounding", 1)


def test_an_unbuilt_model_is_recorded_with_the_weights_that_it_started_from(here):
    for path, is_built in (("a.h5", True), ("b.h5", False)):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([L.Dense(3, name="a"), L.BatchNormalization(name="b")])
        if is_built:
            model.build((None, 5))
        model.compile("sgd", "mse")
        with divergence.record(path):
            model.train_on_batch(zoo.normal(4, 5), zoo.normal(4, 3))
    assert divergence.diff("a.h5", "b.h5").verdict == "identical"


def test_a_model_with_two_inputs_is_recorded_from_a_list(here):
    model, x = zoo.two_towers()
    model, x = keras.Model(model.inputs, model.outputs[0]), list(x.values())
    model.compile("sgd", "mse")
    with divergence.record("a.h5"):
        model.predict(x, verbose=0)
        model(x)
        model.fit(x, zoo.normal(5, 1), verbose=0)
    with divergence.open_trace("a.h5") as trace:
        assert [len(trace.recording(key).role("batch")) for key in trace.keys] == [2, 2, 2]


def test_any_true_value_is_train_mode(here):
    model, x = zoo.cnn()
    with divergence.record("a.h5"):
        model(x, training=1)
    with divergence.open_trace("a.h5") as trace:
        assert trace.recording(trace.keys[0]).calls[0].training


def test_an_rnns_dropout_is_no_draw_in_inference(here):
    model, x = zoo.bilstm()
    for path in ("a.h5", "b.h5"):
        with divergence.record(path):
            model(x)
    assert divergence.diff("a.h5", "b.h5").verdict == "identical"


def test_a_metric_that_differs_is_named(here):
    model, x = zoo.bilstm()
    for path, threshold in (("a.h5", 0.01), ("b.h5", 0.99)):
        model.compile(loss="mse", metrics=[keras.metrics.BinaryAccuracy("hits", threshold=threshold)])
        with divergence.record(path):
            model.evaluate(x, np.ones((8, 4)), verbose=0)
    assert [(f.cause, f.tensor) for f in divergence.diff("a.h5", "b.h5").findings] == [
        ("code", "the logged hits")
    ]


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_traced_training_step_blocks_agreement_until_its_remedy_is_taken(here, eagerly):
    needs("tensorflow")
    import tensorflow as tf

    (model, x), optimizer = zoo.cancelling(), keras.optimizers.SGD()

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))  # an array, so no argument shows that this is traced
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    tf.config.run_functions_eagerly(eagerly)
    try:
        with divergence.record("a.h5"):
            model(x)
            step()
    finally:
        tf.config.run_functions_eagerly(False)
    result = divergence.diff("a.h5", "a.h5")
    assert result.verdict == ("identical" if eagerly else "inconclusive") and optimizer.iterations == 1
    assert ("run_functions_eagerly(True)" in str(result.unchecked)) != eagerly
    assert "recording failed" not in str(result.unchecked)


def test_a_failed_recording_is_one_plain_sentence(here):
    model = keras.Sequential([keras.Input((3,)), L.Dense(2)])
    with pytest.raises(divergence.DivergenceError) as caught, divergence.record("a.h5"), suppress(ValueError):
        model([zoo.normal(2, 3), zoo.normal(2, 3)])
    message = str(caught.value)
    assert "holds 2 arrays" in message and "DivergenceError" not in message and ".." not in message
