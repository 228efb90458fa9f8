"""A batch reaches a Keras model in the form in which Keras itself would take it."""

import numpy as np
import pytest

import divergence
from tests.conftest import needs

needs("keras")
import keras

from divergence.sides.keras import batches
from tests.support.keras_zoo import normal

pytestmark = pytest.mark.filterwarnings("ignore")
A, B = normal(4, 3), normal(4, 3, seed=1)


@pytest.mark.parametrize(
    "value",
    [A, [A], [[A]], [A, B], [2.0, A], {"0": A, "1": B}, {"a.b": [A], "c": [A, B]}, [[1, 2]], ["a", "b"], 2.0],
)
def test_what_is_taken_apart_is_put_together_alike(value):
    np.testing.assert_equal(whole := batches.nested(batches.flattened(value)), value)
    assert type(whole) is type(value)


def test_a_list_gives_one_array_to_each_input():
    given = [keras.Input((3,)), keras.Input((3,))]
    model = keras.Model(given, keras.layers.Subtract()(given))
    result = divergence.compare(model, [A, B], devices="cpu,cpu")
    assert result.verdict == "identical" and result.header.batch.startswith("[4, 3] float32, [4, 3] float32")


@pytest.mark.parametrize(("shape", "fitted"), [((4, 6, 6), "[4, 6, 6, 1]"), ((6, 6, 1), "[1, 6, 6, 1]")])
def test_a_missing_axis_is_added_where_it_fits(shape, fitted):
    model = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Conv2D(2, 3)])
    assert divergence.compare(model, normal(*shape), devices="cpu,cpu").header.batch.startswith(fitted)
