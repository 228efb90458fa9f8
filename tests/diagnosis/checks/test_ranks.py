"""One process against two ranks that share the batch, from traces that are made by hand."""

from dataclasses import replace

import pytest

import divergence
from divergence.sides.state import fingerprint
from divergence.trace.files import rank_name
from divergence.trace.schema import Grid, Header, Key, SideInfo
from divergence.trace.writer import Writer
from tests.support.handmade import STORE, X, Y, moved, normal, recording

W, G = normal(seed=3), normal(seed=4)


def write(path, made, rank=0, size=1):
    made.grid, made.model, made.gradients_are_final = Grid(size, rank), "Net", True
    made.step_gradients = [
        replace(e, tensor=fingerprint(STORE.get(e.tensor))) for e in made.role("param_grad")
    ]
    with Writer(rank_name(path, rank) if size > 1 else path) as writer:
        writer.add(Key(rank=rank), writer.borrow(made, STORE))
        writer.publish(
            Header("run", "Net", sides=[SideInfo("cpu", dtype="float32")], rank=rank, world_size=size)
        )


def diffed(folder, gradients=(G, G), weights=(W, W), hidden=lambda piece: piece):
    """`hidden` changes how a rank holds the tensor between the two layers, and its gradient."""

    def recorded(rows, hidden, weight, gradient):
        return recording(
            {"a": hidden(Y[rows]), "b": X[rows]},
            X[rows],
            gradients={"b": G[rows], "a": hidden(W[rows]), "": Y[rows]},
            weights={"w": weight},
            weight_gradients={"w": gradient},
        )

    write(folder / "a.h5", recorded(slice(None), lambda whole: whole, W, G))
    for rank, rows in enumerate((slice(32), slice(32, None))):
        write(folder / "b.h5", recorded(rows, hidden, weights[rank], gradients[rank]), rank, 2)
    result = divergence.diff(folder / "a.h5", folder / "b.h5")
    return [(found.reason, found.ranks) for found in result.findings], result.exit_status


def test_ranks_with_their_shares_of_the_rows_agree(tmp_path):
    assert diffed(tmp_path, [moved(G, 1e-7)] * 2) == ([], 0)


def test_gradients_that_are_summed_are_named_though_they_are_not_exact(tmp_path):
    assert diffed(tmp_path, [moved(G, 0.03) * 2] * 2) == ([("ranks_scaled_gradient", [0, 1])], 1)


def test_gradients_that_are_not_reduced_are_named(tmp_path):
    assert diffed(tmp_path, (G + W, G - W)) == ([("ranks_unreduced_gradient", [0, 1])], 1)


@pytest.mark.parametrize(("gap", "reasons"), [(1e-7, []), (4e-6, ["ranks_replica_weights"])])
def test_replicas_must_stay_together(tmp_path, gap, reasons):
    assert [reason for reason, _ in diffed(tmp_path, weights=(W, moved(W, gap)))[0]] == reasons


@pytest.mark.parametrize(("factor", "status"), [(1.0, 0), (1.1, 1)])
def test_a_tensor_that_cannot_be_read_excuses_no_wrong_gradient(tmp_path, factor, status):
    assert diffed(tmp_path, [G * factor] * 2, hidden=lambda piece: piece[:5, :7])[1] == status
