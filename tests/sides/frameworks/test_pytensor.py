"""PyTensor graphs, whose named variables are the layers."""

import numpy as np
import pytest

import divergence
from divergence.errors import DivergenceError
from tests.conftest import needs
from tests.support.cases import answers

needs("pytensor")
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Op

from divergence.sides.pytensor import graph

pytestmark = pytest.mark.filterwarnings("ignore")
WIDE = "cpu+backend=python,cpu+backend=python+dtype=float64"


def named(name, variable):
    variable.name = name
    return variable


def normal(*shape):
    return np.random.RandomState(len(shape)).normal(size=shape).astype("float32")


def network(middle=pt.tanh):
    """One weight serves two layers, `hidden` has two users, and the last sum has no name."""
    x, rows = pt.fmatrix("x"), pt.ivector("rows")
    weight = pytensor.shared(normal(6, 6) / 2, "weight")
    hidden = named("hidden", middle(x @ weight))
    again = named("again", pt.sigmoid(hidden @ weight.T)[rows])
    return {"total": again.sum(0) + hidden[0], "again": again}, {x: normal(4, 6), rows: [3, 0, 0]}, weight


@pytest.mark.parametrize("backend", ["c", "numba"])
def test_the_linkers_agree(backend):
    result = divergence.compare(*network()[:2], devices=f"cpu+backend=python,cpu+backend={backend}")
    assert result.verdict in ("identical", "rounding") and result.coverage == 1, answers(result)
    assert [side.backend for side in result.header.sides] == ["python", backend]


def test_outputs_and_gradients_are_pytensors_own(tmp_path):
    outputs, inputs, weight = network()
    result = divergence.compare(outputs, inputs, devices=WIDE, output=tmp_path / "r.h5")
    assert (result.verdict, {row.layer for row in result.rows}) == ("rounding", {"", "hidden", "again"})
    with divergence.open_trace(result.path) as trace:
        recording = trace.recording(trace.keys[0])
        seeds, (gradient,), made = (
            [trace.get(entry.tensor).values() for entry in entries]
            for entries in (recording.role("upstream"), recording.role("param_grad"), recording.outputs())
        )
    cost = sum((output * seed).sum() for output, seed in zip(outputs.values(), seeds))
    wanted = pytensor.function(list(inputs), [*outputs.values(), pytensor.grad(cost, weight)], "FAST_COMPILE")
    for ours, theirs in zip([*made, gradient], wanted(*inputs.values()), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


class Sloppy(Op):
    """The identity, but for a slight error in float32."""

    __props__ = ("forward", "backward")

    def __init__(self, forward, backward):
        self.forward, self.backward = forward, backward

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, results):
        (x,) = inputs
        results[0][0] = x * x.dtype.type(self.forward() if x.dtype == "float32" else 1)

    def pullback(self, inputs, outputs, gradients):
        return [Sloppy(self.backward, self.forward)(gradients[0])]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fault_is_placed_at_its_variable(phase):
    factors = [lambda: 1.0003, lambda: 1.0][:: 1 if phase == "forward" else -1]
    result = divergence.compare(*network(lambda x: Sloppy(*factors)(pt.tanh(x)))[:2], devices=WIDE)
    assert [(f.layer, f.phase, f.cause, f.side) for f in result.findings] == [("hidden", phase, "kernel", 0)]


def test_repeat_finds_a_variable_that_varies():
    varying = Sloppy(lambda: 1 + np.random.default_rng().uniform() / 100, lambda: 1.0)
    assert divergence.repeat(*network()[:2], device="cpu+backend=python", runs=2).verdict == "identical"
    result = divergence.repeat(*network(varying)[:2], device="cpu+backend=python", runs=2, backward=False)
    assert [(f.layer, f.cause) for f in result.findings] == [("hidden", "nondeterministic")]


def test_the_outputs_are_those_of_the_whole_graph_with_its_rewrites():
    x = pt.fvector("x")
    result = divergence.compare(
        pt.log(1 + named("grown", pt.exp(x))),
        {x: [1, 100]},
        devices="cpu+backend=python,cpu+backend=python",
        backward=False,
    )
    assert result.verdict == "identical" and any(
        "Recording the layers moves" in note for note in result.notes
    )


def test_the_default_linker_is_pytensors():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        assert graph.default_backend() == "python"


def test_bad_requests_say_what_to_do():
    outputs, inputs, _ = network()
    for given, options, words in [
        (None, {}, "without its inputs"),
        ({}, {}, "x, rows has no value|rows, x has no value"),
        (dict.fromkeys(inputs, "text"), {}, "does not fit"),
        (inputs, {"steps": 2}, "Drop --steps"),
        (inputs, {"devices": "cpu,cpu+threads=1"}, "no setting of PyTensor"),
    ]:
        with pytest.raises(DivergenceError, match=words):
            divergence.compare(outputs, given, **{"devices": WIDE, **options})


def squared(x):
    given = x.type()
    return OpFromGraph([given], [given * given])(x)


def recurrent(x):
    return pytensor.scan(lambda row, state: pt.tanh(row + state), [x], [pt.zeros(6, "float32")])[0]


@pytest.mark.parametrize(
    "middle",
    [pt.special.softmax, squared, recurrent, lambda x: x.cumsum(0).sum(1, keepdims=True).repeat(6, 1)],
)
def test_ops_with_a_graph_or_a_dtype_of_their_own_run_in_float64(middle, tmp_path):
    result = divergence.compare(*network(middle)[:2], devices=WIDE, output=tmp_path / "r.h5")
    assert (result.verdict, result.coverage) == ("rounding", 1), answers(result)
    with divergence.open_trace(result.path) as trace:
        assert trace.tensor("hidden", side=1).dtype == np.float64
