"""`make test-gpu`: Keras on a GPU, with the back end in DIVERGENCE_TEST_BACKEND."""

import pytest

import divergence
from tests.conftest import needs
from tests.support.cases import answers

needs("keras")
import keras

from divergence.sides.keras import backends
from tests.support import keras_zoo as zoo

has_gpu = "cuda:0" in backends.named(keras.backend.backend()).devices()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not has_gpu, reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["bilstm", "cnn", "transformer", "two_towers", "noisy", "frozen_base"])
def test_healthy_models_are_rounding_with_tf32_off(name, train):
    result = divergence.compare(*zoo.MODELS[name](), devices="cpu,cuda+tf32=off", train=train)
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)


def test_tf32_is_one_finding_with_a_fix_that_works():
    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256, name=name) for name in "ab")])
    (finding,) = divergence.compare(model, zoo.normal(64, 256), devices="cpu,cuda+tf32=on").findings
    assert (finding.layer, finding.cause, finding.side, finding.setting) == ("a", "precision", 1, "tf32")
    assert finding.fix.after < finding.fix.before / 10


def test_a_training_is_rounding():
    result = divergence.compare(*zoo.two_towers(), devices="cpu,cuda+tf32=off", train=True, steps=3)
    assert result.verdict == "rounding", answers(result)
