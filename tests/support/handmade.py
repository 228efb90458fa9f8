"""Recordings made by hand and a runner of NumPy arrays, to test one check with no framework."""

from dataclasses import replace

import numpy as np

from divergence.diagnosis.comparison import Comparison, Step
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.errors import ReplayError
from divergence.numerics import sketch
from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit
from divergence.numerics.measure import measure
from divergence.sides.base import Pass
from divergence.sides.state import Sketcher
from divergence.terms import Slot
from divergence.trace.schema import Call, Diagnosis, Entry, Header, Recording, SideInfo, Stored


class Memory:
    """A store."""

    def __init__(self):
        self._arrays = {}

    def put(self, array, role=None):
        ref = f"{array.dtype} {array.shape} {sketch.checksum(array)}"
        self._arrays[ref] = array
        return Stored(array.dtype, array.shape, sketch.checksum(array), ref=ref)

    def get(self, stored):
        return self._arrays[stored.ref]


STORE = Memory()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape or (64, 64))


def moved(values, gap, seed=1):
    """With noise at right angles to them, of that relative size."""
    noise = normal(*values.shape, seed=1000 + seed)
    noise -= values * np.vdot(noise, values) / np.vdot(values, values)
    return values + noise * gap * np.linalg.norm(values) / np.linalg.norm(noise)


X, Y = normal(seed=1), normal(seed=2)


def stored(values, dtype="float32", light=False):
    values = np.asarray(values)
    array = Array.rounded(values, dtype) if values.dtype.kind == "f" else Array.of(values)
    return (Sketcher() if light else STORE).put(array, "input")


def recording(
    outputs=None, x=X, *, gradients=None, weights=None, weight_gradients=None, updates=None,
    dtype="float32", light=False, control=None, ops=("mm",), **fields,
):  # fmt: skip
    """A chain of layers, from the `outputs` of each by its name. `gradients` has what comes back into each
    from the end, and under "" what comes out of the first. The weights belong to the first layer.
    """
    outputs = {"a": Y} if outputs is None else outputs
    made = Recording(
        [Call("", 0, "Chain", dtype=dtype)],
        holds_state=True,
        backward=bool(gradients or weight_gradients),
        **fields,
    )
    entries, first = made.entries, next(iter(outputs))

    def add(layer, role, path, values, owner=-1, alias_of=None, kept_light=light):
        moved_by = Limit(control, 4 * control, 2 * control, control) if control and role != "batch" else None
        entries.append(
            Entry(layer, 0, role, path, stored(values, dtype, kept_light), owner, alias_of, control=moved_by)
        )

    add("", "input", "0", x)
    last = x
    for position, (name, values) in enumerate(outputs.items(), 1):
        uses = [f"{name}.{path}" for path in weights or ()] if name == first else []
        made.calls.append(
            Call(name, 0, "Layer", 0, len(entries), len(entries) + 2, ops=list(ops), uses=uses, dtype=dtype)
        )
        add(name, "input", "0", last, 0, len(entries) - 1)
        add(name, "output", "", values, position)
        last = values
    add("", "output", "", last, 0, len(entries) - 1)
    made.calls[0].stop = len(entries)
    names = list(outputs)
    if gradients:
        add("", "output_grad", "", gradients[names[-1]], 0)
        for position, name in reversed(list(enumerate(names, 1))):
            add(name, "output_grad", "", gradients[name], position, len(entries) - 1)
            add(name, "grad", "input:0", gradients[names[position - 2] if position > 1 else ""], position)
    add("", "batch", "0", x)
    for role, given in (("param_grad", weight_gradients), ("state", weights), ("update", updates)):
        for path, values in (given or {}).items():
            add(first, role, path, values, kept_light=light or role != "param_grad")
    return made


def entry_of(made, layer, role, path=""):
    return made.slots()[Slot(layer, 0, role, path)]


def pair(a, b, step=0):
    return Pair(a, b, STORE, step)


class StoredSide:
    def __init__(self, dtype):
        self.info = SideInfo("cpu", dtype=dtype)

    def add_control(self, step, done, everywhere):
        pass


def compared(*steps, scripts=False, runner=None):
    """The result for pairs of recordings, one for each step. A `runner` holds side 1."""
    sides = [StoredSide(made.calls[0].dtype) for made in steps[0]]
    header = Header("diff", sides=[side.info for side in sides], backward=steps[0][0].backward)
    summary = Summary(header)
    comparison = Comparison(summary, sides, STORE, lambda _: None, scripts=scripts)
    for number, (a, b) in enumerate(steps):
        step = Step(number, 0, [Pass(a, sides[0].info), Pass(b, sides[1].info, runner)])
        comparison.judge_layers(step)
        comparison.judge_results(step)
    return summary.finish()


def found(result):
    return [(finding.layer, finding.phase, finding.reason) for finding in result.findings]


def blocked_by(result):
    return " ".join(f"{item.what}: {item.reason}" for item in result.unchecked if item.essential)


class ArrayRunner:
    """Holds a recording whose layers had the other side's inputs, and knows their results in float64.

    `noise(amplitude)` is how far such noise moves a result. `wrong_op` is what an inspection finds.
    """

    def __init__(self, made, truth, noise, constants_lean=0.0, wrong_op=None):
        self._made, self._truth, self._noise = made, truth, noise
        self._constants_lean, self._wrong_op = constants_lean, wrong_op

    def follow(self, step, leader, tolerance, through):
        theirs = leader.slots()
        entries = [
            replace(e, own_error=measure(STORE.get(theirs[e.slot].tensor), STORE.get(e.tensor)))
            if e.is_own_work
            else e
            for e in self._made.entries
        ]
        return 1, replace(self._made, entries=entries)

    def replay(self, number, key, variant, backward):
        if not variant.reference:
            return {slot: STORE.get(self._made.slots()[slot].tensor) for slot in self._truth}
        if variant.noise and variant.amplitude:
            size = self._noise(abs(variant.amplitude))
            return {
                slot: Array.of(moved(values, size, 7 + variant.seed)) for slot, values in self._truth.items()
            }
        lean = self._constants_lean if variant.noise else 0.0
        return {slot: Array.of(values * (1 + lean)) for slot, values in self._truth.items()}

    def inspect(self, number, key, variant, backward, rerun):
        return Diagnosis("backward" if backward else "forward", (self._wrong_op,) if self._wrong_op else ())

    def uncompiled(self, number):
        raise ReplayError("it has no layers")

    def switches(self, call):
        return ()

    def weights(self, names):
        return []

    def repair(self, number, slots, backward):
        return []
