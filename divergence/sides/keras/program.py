"""A loaded Keras model as a `Program`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import coarsest, wider_than
from divergence.sides import host
from divergence.sides.failures import raise_if_ours
from divergence.sides.keras import batches, training
from divergence.sides.keras.keras2 import Keras2
from divergence.sides.keras.passes import KerasPass, Loss
from divergence.sides.keras.replay import KerasReplay
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.loading.data import as_numpy, read_data
from divergence.sides.sinks import Guide
from divergence.sides.taped.program import Batch, Ran, Rerun, Run, Values
from divergence.sides.taped.runner import TapedRunner
from divergence.sides.taped.tape import Tape
from divergence.spec import KERAS_BACKENDS, Job, SideSpec, Switches, Training
from divergence.trace.schema import Call, Inner, SideInfo, Store

_SETTINGS = ("backend", "dtype", "autocast", "hashseed", "python")


class KerasProgram:
    """A script's call brings its own `loss`, and the `seeds` that its generators had."""

    def __init__(
        self, structure: KerasStructure, name: str, weights: Values, batch: Batch | None = None
    ) -> None:
        self._structure, self._api, self._backend, self._batch = (
            structure,
            structure.api,
            structure.backend,
            batch,
        )
        self.name, self.batch_description, self.weights = name, "", weights
        self.layers, self.trainable = list(structure.layers), structure.trainable
        self.notes: list[str] = []
        self.loss: Loss | None = None
        self.seeds: Values | None = None

    def needs_process(self, side: SideSpec) -> bool:
        is_other = side.get("backend") in KERAS_BACKENDS and side.get("backend") != self._backend.NAME
        return is_other or any(side.get(name) for name in self._backend.AT_START)

    def runner(self, side: SideSpec, job: Job, store: Store) -> TapedRunner:
        return TapedRunner(self, side, job, store)

    def family(self, layer: str) -> set[str]:
        return self._structure.family(layer)

    def require(self, side: SideSpec) -> None:
        backend, is_keras_2 = self._backend, isinstance(self._api, Keras2)
        if (asked := side.get("backend")) not in (None, backend.NAME):
            if asked not in KERAS_BACKENDS:
                raise DivergenceError(
                    f"backend={asked} is PyTensor's. Use one of {', '.join(KERAS_BACKENDS)}."
                )
            raise DivergenceError(
                f"The model's own code chose {backend.NAME}, so it cannot run with backend={asked}. "
                "Build it with Keras 3 and do not set KERAS_BACKEND there, or name a saved .keras file."
            )
        known = [name for name in (*_SETTINGS, *backend.SETTINGS) if not (is_keras_2 and name == "autocast")]
        host.refuse_other_settings(side, known, f"{'Keras 2' if is_keras_2 else 'Keras'} on {backend.NAME}")
        if side.get("tf32") == "emulate" or side.get("compile") not in (None, "on", "off"):
            raise DivergenceError(
                f"A Keras model cannot run on {side}. Give tf32= and compile= as on or off."
            )
        if side.get("dtype") and side.get("autocast"):
            raise DivergenceError("dtype= and autocast= each set a Keras model's dtype policy. Keep one.")
        if not {side.device, f"{side.device}:0"} & {*backend.devices(), "cpu:0"}:
            raise host.no_such_device(side, backend.devices(), "cpu,cpu+backend=jax compares two back ends")

    def describe(self, side: SideSpec) -> SideInfo:
        backend, keras = self._backend, self._api.keras
        with backend.applied(side):
            settings = backend.effective(side)
        versions = {keras.__name__: keras.__version__, **backend.versions(side)}
        policy = str(self._structure.model.dtype_policy.name)
        settings.update(
            backend=backend.NAME,
            compile=side.get("compile") or "off",
            dtype=side.get("dtype") or "as given",
            autocast=side.get("autocast") or (policy.removeprefix("mixed_") if "mixed_" in policy else "off"),
        )
        return SideInfo(
            host.public_spec(side, backend.NAME, versions[backend.NAME]),
            host.environment(versions, backend.VARIABLES, backend.card(side)),
            settings,
            side.get("dtype") or side.get("autocast") or self._structure.dtype(),
        )

    def batches(self, training: Training | None) -> list[Batch]:
        found = [self._batch or {}]
        if training is None:
            return [{slot: array for slot, array in found[0].items() if slot.role == "batch"}]
        if training.batches:
            value, name = read_data(training.batches)
            found = batches.KerasBatchFitter(self._structure, self.notes, f"The batches of {name}").sequence(
                value
            )
            self.batch_description = batches.describe(found[0], f"the first of {len(found)} from {name}")
        if training.targets:
            value, name = read_data(training.targets)
            if len(parts := list(batches.flattened(value).values())) != 1:
                raise DivergenceError(
                    f"{name} holds {len(parts)} arrays. Save the targets alone: np.save('y.npy', y)."
                )
            slot, targets = batches.as_entry("target", "", as_numpy(parts[0]), name)
            found = [{**batch, slot: targets} for batch in found]
        return found

    def run(self, tape: Tape, run: Run) -> Ran:
        if not run.batch:
            raise DivergenceError("The trace does not hold its batch. Pass the same one with --input.")
        loss = training.make_loss(self._api, run.training) if run.training else self.loss
        one = KerasPass(self._structure, tape, run, loss, self.seeds)
        try:
            with _quietly():
                return one.execute()
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            raise self._explained(error, run.side, tape, one.failed_shapes) from error

    def _explained(self, error: Exception, side: SideSpec, tape: Tape, shapes: list[Any]) -> DivergenceError:
        text = reason(error)
        if tape.failed is None:
            where = "The backward pass" if tape.recording.backward else "The loss"
        else:
            who = f"Layer {tape.failed!r}" if tape.failed else "The model"
            kind = type(self._structure.layers[tape.failed]).__name__
            where = f"{who} ({kind}), given shape {', '.join(map(str, shapes[:4])) or 'none'},"
        if isinstance(error, MemoryError) or re.search(r"OOM|out of memory|RESOURCE_EXHAUSTED", text):
            remedy = "Use a smaller batch or --no-backward."
        elif re.search("[Dd]etermini", text):
            remedy = "Drop deterministic=on."
        elif re.search("is not in \\[|index out of range in self", text):
            remedy = "An id lies outside the embedding's table; XLA and GPUs hide that. Check the vocabulary."
        elif tape.failed is None:
            remedy = (
                "If only inference matters, pass --no-backward."
                if tape.recording.backward
                else "Check --loss and --targets."
            )
        elif re.search("Tracer|Tensor|tensor|dtype|[Kk]ernel|allowed values", text) and side.settings:
            remedy = (
                "Keras's own layer does not run with these settings. Drop one, such as dtype=."
                if tape.failed and self._structure.is_builtin(self._structure.layers[tape.failed])
                else "Its code may be tied to one back end or dtype. Use keras.ops, or drop that setting."
            )
        else:
            origin = self.batch_description or "from the trace"
            remedy = f"The batch was {origin}. If that is wrong, pass --input or --shape."
        return DivergenceError(f"{where} failed on {side} ({self._backend.NAME}): {text}\n{remedy}")

    def replay(self, plan: Any, rerun: Rerun) -> tuple[Values, Values]:
        try:
            with _quietly():
                return KerasReplay(self._structure, plan, rerun, self.seeds).execute()
        except Exception as error:
            raise_if_ours(error)
            raise ReplayError(reason(error)) from error

    def optimisation_fault(self, run: Run, plain: Guide) -> Inner | None:
        return None

    def reference(self, side: SideSpec) -> SideSpec:
        return SideSpec().changed("dtype", "float64")

    def switches(self, side: SideSpec, call: Call) -> Switches:
        with self._backend.applied(side):
            found = [*_uncompiled(side), *self._backend.switches(side)]
        wider = wider_than(coarsest([call.dtype, call.inner]))
        return (*found, ("dtype", wider)) if wider else tuple(found)

    def steadying_switches(self, side: SideSpec) -> Switches:
        with self._backend.applied(side):
            return (*self._backend.steadying_switches(side), *_uncompiled(side))

    def optimizer(self, side: SideSpec, wanted: Training) -> training.KerasOptimizer:
        return training.KerasOptimizer(self._api, side, wanted)


@contextmanager
def _quietly() -> Iterator[None]:
    """A model's warnings, such as for a mask that a layer drops, would come again with every pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def reason(error: BaseException) -> str:
    """Keras puts an error's cause on a later line, and TensorFlow after the name of a node."""
    text = re.sub(r"\{\{function_node \S+\}\} ", "", str(error))
    inner = re.search(r"\x1b\[1m([^\x1b\n]{1,300})", text) or re.search(
        r"in user code:.*\n +\w+Error: ([^\n]{1,300})", text, re.S
    )
    inner = (
        inner
        or re.search(r"^Exception encountered[^\n]*\n\n([^\n]{1,300})", text)
        or re.search(r"([^\n]{1,300})", text.strip())
    )
    return f"{type(error).__name__}: {inner[1]}" if inner else summary(error)


def _uncompiled(side: SideSpec) -> Switches:
    return (("compile", "off"),) if side.get("compile") == "on" else ()
