from itertools import product

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from divergence.numerics import shards, sketch
from divergence.numerics.formats import Array
from divergence.numerics.shards import Axis, Split
from divergence.terms import rank_list

SHAPES = st.lists(st.sampled_from([1, 2, 3, 7, 16, 256, 300]), min_size=1, max_size=3).filter(
    lambda shape: np.prod(shape) < 400_000
)


@settings(max_examples=60)
@given(SHAPES, st.data())
def test_the_placed_sketches_of_all_pieces_add_up_to_the_sketch_of_the_whole(shape, data):
    splits = st.builds(Split, st.just("shard"), st.integers(0, len(shape) - 1), st.integers(1, 2))
    mesh = data.draw(st.lists(st.tuples(splits, st.integers(2, 3)), min_size=1, max_size=2))
    whole = np.random.default_rng(0).normal(size=shape)
    whole.flat[0] = data.draw(st.sampled_from([1.0, np.nan, -np.inf]))
    pieces = []
    for places in product(*(range(size) for _, size in mesh)):
        held = shards.positions(shape, [Axis(*axis, place) for axis, place in zip(mesh, places)])
        text = shards.placed_sketch(Array.of(whole[np.ix_(*held)]), shape, held)
        pieces.append(sketch.unpack("float64", text))
    joined, expected = shards.side_by_side(pieces), sketch.unpack("float64", sketch.sketch(Array.of(whole)))
    np.testing.assert_allclose(joined.projections, expected.projections, atol=1e-9)
    assert np.isclose(joined.norm, expected.norm) and joined.skipped == expected.skipped


@given(st.integers(1, 40), st.integers(1, 9))
def test_a_dimension_is_shared_out_as_torch_chunks_it(size, ranks):
    held = [
        shards.positions([size], [Axis(Split("shard"), ranks, place)])[0].tolist() for place in range(ranks)
    ]
    assert [part for part in held if part] == [part.tolist() for part in torch.arange(size).chunk(ranks)]


def test_ranks_in_words():
    many = [1], [1, 0], [0, 2, 4], range(512), range(0, 512, 2)
    assert [rank_list(ranks) for ranks in many] == [
        "rank 1",
        "ranks 0 and 1",
        "ranks 0, 2 and 4",
        "ranks 0 to 511",
        "ranks 0, 2, 4, 6, 8 and 251 more",
    ]
