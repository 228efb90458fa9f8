"""One call that a script makes of a Keras model, run again beside it, layer by layer.

The script's own call may be one compiled graph, and to open that up would change what it computes.
A model whose code could write to a file or a log is not run again, and is recorded as one piece.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from divergence.errors import DivergenceError
from divergence.numerics.formats import Array
from divergence.numerics.limits import output_limit
from divergence.numerics.measure import measure, same_bits
from divergence.sides.keras import batches, values
from divergence.sides.keras.cells import WeightCell
from divergence.sides.keras.observe.first_values import FirstValues
from divergence.sides.keras.observe.guarded import GuardedProgram
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.keras.training import options_of
from divergence.sides.keras.values import Tensors
from divergence.sides.loading.data import as_numpy
from divergence.sides.sinks import Guide, Recorder
from divergence.sides.state import Sketcher, fingerprint
from divergence.sides.taped.program import Batch, Values
from divergence.sides.taped.runner import TapedRunner
from divergence.sides.taped.tape import Tape
from divergence.spec import Job, SideSpec, Watchlist
from divergence.terms import Slot
from divergence.trace.schema import (
    COMPILED,
    Entry,
    Key,
    Recording,
    SideInfo,
    Store,
    Stored,
    Unchecked,
    state_name,
)

Known = dict[tuple[int, Slot], tuple[Array, Stored]]  # the latest values of each model's weights


class RecordedKerasCall:
    """Make it just before the script's call, which may change the weights and the seeds."""

    def __init__(
        self, key: Key, structure: KerasStructure, wanted: Watchlist, store: Store | None, known: Known
    ) -> None:
        self.key, self.is_full, self.recording = key, store is not None, Recording()
        self._wanted, self._store, self._known = wanted, store or Sketcher(), known
        self._first_values = None if structure.is_built() else FirstValues(structure)
        self._outputs: Values = {}
        self._one_piece: Tape | None = None  # of a model that is not run again
        self.runner: TapedRunner | None = None
        self._start_from(structure, structure.read)

    @property
    def is_built(self) -> bool:
        """If not, the script's call must come first, inside `building`, and then `take_built_model`."""
        return self._first_values is None

    def building(self) -> AbstractContextManager[None]:
        return self._first_values.noted() if self._first_values else nullcontext()

    def take_built_model(self) -> None:
        if not self.structure.can_be_called():
            raise DivergenceError(
                "its step calls only parts of the model. Give the model a `call`, and call it once first."
            )
        if self._first_values:
            self._start_from(KerasStructure(self.structure.model), self._first_values.read)
            self._first_values = None

    def _start_from(self, structure: KerasStructure, read: Callable[[WeightCell], Array]) -> None:
        self.structure, known = structure, self._known
        self._weights, self._marks = structure.read_weights(read), list[Entry]()
        for slot, array in self._weights.items():
            place = id(structure.model), slot
            if place not in known or not same_bits(known[place][0], array):
                known[place] = array, fingerprint(array)
            self._weights[slot] = known[place][0]
            self._marks.append(Entry(*slot, known[place][1]))
        self._program = GuardedProgram(structure, type(structure.model).__name__, self._weights)
        self._program.seeds = structure.read_seeds(read)
        held = [cell.get() for cell in structure.cells.values()]
        self._side = SideSpec(structure.backend.device_of(held[0]) if held else "cpu")

    def describe(self, compiled: bool) -> SideInfo:
        info = self._program.describe(self._side)
        return replace(info, settings={**info.settings, "compile": "on" if compiled else "off"})

    def record(
        self, x: Any, train: bool, targets: dict[str, Any] | None = None, backward: bool = False
    ) -> None:
        """With `targets`, it ends in the model's loss. That is where a `backward` pass starts."""
        structure, wanted = self.structure, self._wanted
        batch = batches.KerasBatchFitter(structure, []).fit(x, with_labels=False)
        if targets is not None:
            batch.update(self._as_targets(targets))
            self._program.loss = lambda x, result, given: self._loss(x, result, given, train)
        if self._program.obstacle:
            self._record_as_one_piece(batch, train, backward)
        else:
            job = Job(train, backward, None, wanted.layers, wanted.depth, share_draws=False)
            runner = self._program.runner(self._side, job, self._store)
            self.recording, self._outputs = runner.observe(self.key.step, batch)
            self.runner = runner if self.is_full else None
        self.recording.model = self._program.name
        self.recording.entries += self._marks

    def _record_as_one_piece(self, batch: Batch, train: bool, backward: bool) -> None:
        """Its outputs come later: what the script got, or of a step that gives none, the loss."""
        tape = self._one_piece = Tape(Recorder(self._store, Guide(Recording(), self._store)))
        call = self.structure.describe("", True, (), {})
        uses = [state_name(slot.layer, slot.path) for slot in self._weights]
        tape.begin(replace(call, training=train, ops=[COMPILED], uses=uses))
        for slot, array in batch.items():
            if slot.role == "batch":
                tape.cross("input", slot.path, array)
        self.recording = tape.recording
        self.recording.calls[0].stop = len(self.recording.entries)
        self.recording.entries += [Entry(*slot, self._store.put(a, slot.role)) for slot, a in batch.items()]
        what = "the model's layers and gradients" if backward else "the model's layers"
        reason = f"{self._program.obstacle}, so the model was not run again, and has no float64 check"
        self.skip(what, reason)

    def _add_output_of_piece(self, path: str, array: Array) -> None:
        if self._one_piece:
            self._one_piece.cross("output", path, array)
            self.recording.calls[0].stop = len(self.recording.entries)

    @staticmethod
    def _as_targets(targets: dict[str, Any]) -> Batch:
        parts = batches.flattened(targets).items()
        return dict(batches.as_entry("target", path, as_numpy(part), "The targets") for path, part in parts)

    def _loss(self, x: Any, result: Any, given: Tensors, train: bool) -> Any:
        targets = batches.nested(given) if given else {}
        api, model = self.structure.api, self.structure.model
        return api.loss(model, x, targets.get("y"), result, targets.get("sample_weight"), train)

    def skip(self, what: str, reason: str, essential: bool = False) -> None:
        self.recording.unchecked.append(Unchecked(what, reason, essential))

    def add_real_result(self, result: Any) -> None:
        """What the script itself got. Our layers must come to the same, or they say nothing about it."""
        backend = self.structure.backend
        for path, tensor in values.split(self.structure.api, result)[1].items():
            ours, real = self._outputs.get(Slot("", 0, "output", path)), values.read(backend, path, tensor)
            self._add_output_of_piece(path, real)
            if ours is None:
                continue
            self.recording.computed[f"its result {path}".strip()] = Sketcher().put(real, "output")
            gap = measure(ours, real).gap
            if gap > output_limit(self.structure.dtype()) and not self.recording.role("draw"):
                reason = (
                    f"its result is {gap:.1e} from that of its layers one by one; try compare with compile=on"
                )
                self.skip("the model as the script ran it", reason, essential=True)

    def add_logs(self, logs: Any) -> None:
        """The loss and the metrics, as the step gave them."""
        for name, tensor in values.split(self.structure.api, logs)[1].items():
            array = values.read(self.structure.backend, name, tensor)
            self.recording.computed[f"the logged {name}"] = Sketcher().put(array, "output")
            if name == "loss":
                self._add_output_of_piece(name, array)

    def add_options(self, optimizer: Any) -> None:
        self.recording.optimizer = {**options_of(optimizer), **self.recording.optimizer}

    def add_updates(self, trained: list[Any]) -> None:
        """How the script's optimizer moved these variables."""
        ids, done = set(map(id, trained)), {entry.slot for entry in self.recording.role("update")}
        for slot, cell in self.structure.cells.items():
            if id(cell.variable) in ids and slot.with_role("update") not in done:
                update = self.structure.backend.to_array(cell.get()).wide() - self._weights[slot].wide()
                self.recording.entries.append(
                    Entry(*slot.with_role("update"), Sketcher().put(Array.of(update), "update"))
                )
