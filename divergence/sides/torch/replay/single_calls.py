"""The methods of a `Runner` that take one layer call. sides/base.py says what each is for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import Array
from divergence.sides.failures import raise_if_ours
from divergence.sides.torch.replay.graph_recorder import GraphRecorder
from divergence.sides.torch.replay.guided_replay import GuidedReplay, StoredPass
from divergence.sides.torch.replay.inspector import Inspector
from divergence.spec import Variant
from divergence.terms import CallKey, Phase, Slot
from divergence.trace.schema import Diagnosis, Graph, Store


class SingleCalls(ABC):
    _store: Store

    @abstractmethod
    def _stored(self, number: int) -> StoredPass: ...

    @abstractmethod
    def _attempts(self, number: int, key: CallKey, variant: Variant) -> Iterator[GuidedReplay]:
        """The ways to replay a call, the best first."""

    def _replayed(
        self,
        number: int,
        key: CallKey,
        variant: Variant,
        backward: bool,
        inspector: Inspector | GraphRecorder | None = None,
    ) -> GuidedReplay:
        if key not in self._stored(number).positions:
            raise ReplayError("this side did not make that call")
        failure = ""
        for replay in self._attempts(number, key, variant):
            try:
                replay.run(backward, inspector.on if inspector else None)
            except ReplayError as error:
                failure = failure or str(error)
            except DivergenceError:
                raise
            except Exception as error:
                raise_if_ours(error)
                failure = failure or summary(error)
            else:
                return replay
        raise ReplayError(failure)

    def replay(self, number: int, key: CallKey, variant: Variant, backward: bool) -> dict[Slot, Array]:
        results, stage = self._replayed(number, key, variant, backward).results, self._stored(number)
        if (padding := stage.capture.recording.padding) is None:
            return results
        stored = {slot: stage.guide.values(slot) for slot in results}
        return {
            slot: padding.filled(made, s) if (s := stored[slot]) else made for slot, made in results.items()
        }

    def inspect(self, number: int, key: CallKey, variant: Variant, backward: bool, rerun: bool) -> Diagnosis:
        inspector = Inspector(self._store, rerun, variant.thorough)
        self._replayed(number, key, variant, backward, inspector)
        phase: Phase = "backward" if backward else "forward"
        return Diagnosis(
            phase, tuple(op for op in inspector.wrong if op.phase == phase), inspector.suspect(phase)
        )

    def graph(self, number: int, key: CallKey, variant: Variant) -> Graph | None:
        recorder = GraphRecorder(self._store)
        self._replayed(number, key, variant, False, recorder)
        return recorder.graph()
