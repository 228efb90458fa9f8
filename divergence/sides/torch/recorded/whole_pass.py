"""Runs a script's whole call of a model again from its recorded ops."""

from __future__ import annotations

from divergence.numerics.formats import Array
from divergence.sides.sinks import Passing, Sink
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.recorded.events import Event, Value
from divergence.sides.torch.recorded.replay import OpReplay, RecordedPass
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.spec import Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Entry, Recording


class WholePass(OpReplay):
    """Runs every op of the model's call, free, and gives each tensor at a boundary to a sink.

    With `opens_graphs`, the calls inside a compiled graph have boundaries too.
    """

    def __init__(
        self, stage: RecordedPass, sink: Sink, noise: RoundingNoise | None = None, opens_graphs: bool = False
    ) -> None:
        super().__init__(stage, stage.capture.recording.calls[0].key, Variant((("compile", "off"),)))
        self._sink, self._noise, self._opens_graphs = sink, noise, opens_graphs

    def finished(self) -> Capture:
        self.run(self._before.backward)
        self._finished.recording.backward = self._before.backward
        return self._finished

    def _let_go(self) -> None:
        self._finished = self._capture
        super()._let_go()

    def _runs(self, key: CallKey) -> bool:
        return True

    def _has_boundary(self, key: CallKey) -> bool:
        return self._opens_graphs or key in self._stage.positions

    def _crossed(self, value: Value, place: int, first: int) -> None:
        """Nothing is handed in later, so no tensor has to be kept."""

    def _from_outside(self, total: Slot) -> Array | None:
        """The script's loss can have come only from the model's outputs, and from the state that it wrote."""
        is_output = total.role == "output_grad" and (total.call_key == self._key or total.is_written_state)
        values = super()._from_outside(total) if is_output else None
        return values if values is not None and values.values().any() else None

    def _require_faithful(self, events: list[Event], is_inspected: bool) -> None:
        """Whoever takes the results measures them."""

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        given = self._sink.take(entry, tensor, recording)
        # The later ops are those that followed from the recorded indices, with their sizes.
        return self._stage.guide.values(entry.slot) if entry.role == "index" else given
