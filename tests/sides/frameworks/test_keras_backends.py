"""Healthy Keras models are quiet across back ends and settings, and are left as they were."""

import os
import subprocess
import sys

import numpy as np
import pytest

import divergence
from divergence.errors import DivergenceError
from divergence.spec import Training
from tests.conftest import ROOT, needs
from tests.support.cases import answers

needs("keras")
import keras

from tests.support import keras_zoo as zoo

pytestmark = pytest.mark.filterwarnings("ignore")
HERE = keras.backend.backend()


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_back_ends_traces_are_rounding_here(backend, tmp_path):
    needs("tensorflow", backend)
    few = ["bilstm", "two_towers", "autoencoder"]  # JAX compiles every op
    names = list(zoo.MODELS) if backend == "torch" else few
    command = [sys.executable, "-m", "tests.support.keras_zoo", tmp_path, "cpu", *names]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "KERAS_BACKEND": backend}, check=True)
    for name in names:
        for mode in ("eval", "train"):
            theirs, ours = tmp_path / f"{name}-{mode}.h5", tmp_path / "ours.h5"
            zoo.record(name, mode, "cpu", ours)
            for result in (
                divergence.compare(zoo.MODELS[name]()[0], against=theirs),
                divergence.diff(theirs, ours),
            ):
                assert (result.verdict, result.coverage) == ("rounding", 1), (name, mode, answers(result))
                assert [side.backend for side in result.header.sides] == [backend, "tensorflow"]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_float64_is_rounding_and_really_float64(name, tmp_path):
    model, x = zoo.MODELS[name]()
    result = divergence.compare(
        model, x, devices="cpu,cpu+dtype=float64", train=True, output=tmp_path / "r.h5"
    )
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)
    with divergence.open_trace(result.path) as trace:
        recording = trace.recording(next(key for key in trace.keys if key.side == 1 and not key.guided))
    assert {entry.tensor.dtype for entry in recording.outputs() + recording.role("param_grad")} == {"float64"}


@pytest.mark.parametrize("side", ["autocast=bfloat16", "dtype=float16"])
@pytest.mark.parametrize("name", ["bilstm", "transformer"])
def test_sixteen_bits_are_rounding(name, side):
    result = divergence.compare(*zoo.MODELS[name](), devices=f"cpu,cpu+{side}", train=True)
    assert result.verdict == "rounding", answers(result)


@pytest.mark.parametrize("name", ["bilstm", "two_towers", "autoencoder"])
def test_xla_is_rounding_with_loops_draws_written_state_and_losses(name):
    needs("tensorflow")
    result = divergence.compare(*zoo.MODELS[name](), devices="cpu,cpu+compile=on", train=True)
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)


@pytest.mark.parametrize("name", ["bilstm", "transformer", "two_towers"])
def test_a_trace_holds_what_the_model_predicts(name, tmp_path):
    model, x = zoo.MODELS[name]()
    zoo.record(name, "eval", "cpu", tmp_path / "a.h5")
    with divergence.open_trace(tmp_path / "a.h5") as trace:
        recorded = [trace.get(entry.tensor).values() for entry in trace.recording(trace.keys[0]).outputs()]
    predicted = model(x)
    for ours, theirs in zip(
        recorded,
        predicted.values() if isinstance(predicted, dict) else keras.tree.flatten(predicted),
        strict=True,
    ):
        assert np.array_equal(ours, keras.ops.convert_to_numpy(theirs))


def test_a_training_follows_kerass_own_and_leaves_the_model_alone():
    model, x = zoo.two_towers()
    model = keras.Model(model.input, model.outputs[1])
    before, y = [keras.ops.convert_to_numpy(v) for v in model.variables], zoo.normal(5, 8, seed=3)
    steps = Training(3, "adam", 0.05, "mse")
    result = divergence.compare(
        model, {**x, "labels": y}, devices="cpu,cpu+dtype=float64", train=True, steps=steps
    )
    assert result.verdict == "rounding", answers(result)
    assert all(np.array_equal(a, keras.ops.convert_to_numpy(b)) for a, b in zip(before, model.variables))
    assert {layer.dtype_policy.name for layer in model._flatten_layers()} == {"float32"}
    model.compile(keras.optimizers.Adam(0.05), "mse")
    np.testing.assert_allclose(
        result.curves.losses[0], [model.train_on_batch(x, y) for _ in range(3)], rtol=1e-4
    )


def test_dropout_is_shared_and_has_its_rate(tmp_path):
    result = divergence.compare(
        *zoo.bilstm(), devices="cpu,cpu+dtype=float64", train=True, output=tmp_path / "r.h5"
    )
    with divergence.open_trace(result.path) as trace:
        dropped = [trace.tensor("drop", side=side) == 0 for side in (0, 1)]
    assert (dropped[0] == dropped[1]).all() and 0.35 < dropped[0].mean() < 0.65


def test_selected_layers_leave_the_rest_to_their_callers():
    result = divergence.compare(*zoo.transformer(), devices="cpu,cpu+dtype=float64", depth=1)
    assert result.verdict == "rounding"
    assert {row.layer for row in result.rows} == {"", "embed", "block0", "block1"}


@pytest.mark.parametrize(
    ("side", "words"),
    [
        ("cpu+layout=channels_last", "layout= is no setting of Keras"),
        ("cpu+backend=numba", "is PyTensor's"),
        ("cpu+backend=jax", "needs a process of its own"),
        ("cpu+dtype=float16+autocast=float16", "Keep one"),
        ("cuda:7", "cannot be used"),
    ],
)
def test_a_side_that_would_do_nothing_is_refused(side, words):
    with pytest.raises(DivergenceError, match=words):
        divergence.compare(*zoo.cancelling(), devices=f"cpu,{side}")


def test_a_torch_model_has_no_back_end():
    with pytest.raises(DivergenceError, match="backend= is no setting of a torch model"):
        divergence.compare("divergence.demo:build", devices="cpu,cpu+backend=c")


def test_a_missing_back_end_gives_way_to_one_that_is_installed(here, shell):
    zoo.cnn()[0].save("model.keras")
    done = shell("record", "model.keras", "-o", "a.h5", KERAS_BACKEND="openvino")
    assert done.returncode == 0, done.stderr
    with divergence.open_trace("a.h5") as trace:
        (side,) = trace.header.sides
    assert side.backend == HERE and {"keras", HERE} <= set(side.environment)


def test_a_stateful_rnn_repeats_and_keeps_its_state():
    rnn, x = keras.layers.LSTM(4, stateful=True), zoo.normal(2, 5, 3)
    model = keras.Sequential([keras.Input((5, 3), 2), rnn])
    model(x)
    before = [state.numpy() for state in rnn.states]
    assert divergence.repeat(model, x, runs=2).verdict == "identical"
    assert divergence.compare(model, x, devices="cpu,cpu+dtype=float64", steps=2).verdict == "rounding"
    assert all(map(np.array_equal, before, [state.numpy() for state in rnn.states]))


@pytest.mark.skipif(HERE != "torch", reason="needs the torch back end")
def test_draws_that_a_layer_takes_from_torch_itself_are_shared():
    import torch

    def noisy(x):
        x = x + torch.randn_like(x) * torch.rand(x.shape, dtype=x.dtype, device=x.device)
        return torch.nn.functional.dropout(x + torch.normal(x, 0.1), 0.3)

    parts = [keras.layers.Lambda(noisy, output_shape=(32,)) for _ in range(2)]
    model = keras.Sequential([keras.Input((32,)), *parts])
    result = divergence.compare(model, devices="cpu,cpu+dtype=float64", train=True)
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)


@pytest.mark.parametrize("kind", ["RandomRotation", "RandomElasticTransform"])
def test_augmentation_is_rounding_in_float64(kind):
    model = keras.Sequential([keras.Input((8, 8, 1)), getattr(keras.layers, kind)(factor=1.0)])
    result = divergence.compare(model, devices="cpu,cpu+dtype=float64", train=True)
    assert result.verdict == "rounding", answers(result)
