"""`run`, and the API's `record`, on code that calls Keras models by itself."""

import os
import subprocess
import sys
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


@pytest.mark.parametrize(
    ("package", "backend"),
    [("keras", "tensorflow"), ("keras", "jax"), ("keras", "torch"), ("tf_keras", "tensorflow")],
)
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


def fitted(path, rate=0.01, labels=0, loss="mse", seed=0, scale=1.0):
    keras.utils.set_random_seed(seed)
    parts = [L.Dense(8, "tanh", name="a"), L.Dropout(0.2, name="drop"), L.Dense(2, name="b")]
    model = keras.Sequential(parts)
    if seed:
        model.build((None, 5))
        model.set_weights(fitted(None).get_weights())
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
