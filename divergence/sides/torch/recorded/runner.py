"""The runner of one call that a script made. It holds that call as pass 0, and does not hold the model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import Array
from divergence.numerics.limits import output_limit
from divergence.numerics.measure import Difference, measure
from divergence.numerics.sketch import checksum
from divergence.sides.base import Numbered
from divergence.sides.failures import raise_if_ours
from divergence.sides.sinks import Guide, Measurer, Passing, Recorder, Sink
from divergence.sides.torch import internals, settings, switches
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.recorded.replay import OpReplay, RecordedPass, ScriptCall
from divergence.sides.torch.recorded.whole_pass import WholePass
from divergence.sides.torch.replay.guided_replay import GuidedReplay
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.replay.single_calls import SingleCalls
from divergence.spec import SideSpec, Switches, Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import Call, Entry, Recording, SideInfo, Store


@contextmanager
def _apart_from_the_script(side: SideSpec) -> Iterator[None]:
    """Whatever is still switched on around a `record` block has no part in a replay, and hears none of it."""
    with ExitStack() as stack:
        stack.enter_context(internals.unwatched())
        stack.enter_context(internals.without_saved_tensor_hooks())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.amp.is_autocast_available, {"cpu", side.device_type}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(settings.seeded(torch.device(side.device), 0))
        yield


class RecordedRunner(SingleCalls):
    """The part of a `Runner` that checks a finished pass. sides/base.py says what each method is for."""

    def __init__(
        self, script: ScriptCall, capture: Capture, side: SideSpec, info: SideInfo, store: Store
    ) -> None:
        self._script, self._side, self._info, self._store = script, side, info, store
        self._kept: list[RecordedPass] = []
        self._keep(capture, capture.recording)

    def _keep(self, capture: Capture, values: Recording) -> Numbered:
        self._kept.append(RecordedPass(self._side, capture, Guide(values, self._store), self._script))
        return len(self._kept) - 1, capture.recording

    def info(self) -> SideInfo:
        return self._info

    def switches(self, call: Call) -> Switches:
        return switches.for_call(self._side, self._info.settings, call)

    def _stored(self, number: int) -> RecordedPass:
        return self._kept[number]

    def _attempts(self, number: int, key: CallKey, variant: Variant) -> Iterator[OpReplay]:
        for dense in (True, False) if variant.reference else (True,):
            yield OpReplay(self._kept[number], key, variant, dense)

    def _replayed(self, *args: Any, **kwargs: Any) -> GuidedReplay:
        with _apart_from_the_script(self._side):
            return super()._replayed(*args, **kwargs)

    def _whole_pass(
        self, sink: Sink, noise: RoundingNoise | None = None, opens_graphs: bool = False
    ) -> Capture:
        try:
            return WholePass(self._kept[0], sink, noise, opens_graphs).finished()
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            raise ReplayError(summary(error)) from None

    def control(self, step: int, free: Recording, dtype: str | None, everywhere: bool) -> Numbered:
        """A tensor that the ops do not give again without noise, as behind a gradient hook, gets no control.

        It would be far from the recording for another reason than rounding, and excuse any fault.
        """
        guide = Guide(free, self._store)
        with _apart_from_the_script(self._side):
            noisy = self._whole_pass(Measurer(guide, everywhere), RoundingNoise(dtype, step))
            self._whole_pass(plain := _FarOff(guide, output_limit(dtype)))
        for entry in noisy.recording.entries:
            first = noisy.recording.first_of(entry)
            off, moved = plain.errors.get(first.slot), entry.own_error
            if off and moved and off.rel > moved.rel / 2:
                entry.own_error = None
        return self._keep(noisy, free)

    def uncompiled(self, number: int) -> Numbered:
        with _apart_from_the_script(self._side):
            capture = self._whole_pass(Recorder(self._store, self._kept[number].guide), opens_graphs=True)
        return self._keep(capture, capture.recording)


class _FarOff(Recorder):
    """A sink that notes the tensors that are further from the guide's than `limit`."""

    def __init__(self, guide: Guide, limit: float) -> None:
        super().__init__(None, guide)
        self._limit = limit
        self.errors: dict[Slot, Difference] = {}

    def take(self, entry: Entry, tensor: Passing, recording: Recording) -> Array | None:
        theirs = self._guide.entries.get(entry.slot)
        if entry.role == "draw" or entry.alias_of is not None or theirs is None:
            return super().take(entry, tensor, recording)
        mine = tensor.host()
        if checksum(mine) != theirs.tensor.checksum:
            stored = self._guide.store.get(theirs.tensor)
            padding = self._guide.recording.padding
            if (
                error := measure(stored, padding.filled(mine, stored) if padding else mine)
            ).rel > self._limit:
                self.errors[entry.slot] = error
        return None
