"""Sides whose tensors differ in size: one runs `batch=N` rows at a time, or only one has a cache.

The side with the whole tensors leads, cut down to what the other has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from divergence.diagnosis.comparison import Comparison, Step
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.numerics.formats import coarsest
from divergence.reasons import Reason
from divergence.sides import rows
from divergence.sides.base import Judged, Pass, Side
from divergence.sides.live import LiveSide
from divergence.sides.windows import Window, as_leader
from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Key, Recording, SideInfo
from divergence.workloads.context import Context

_DEPENDS: dict[Reason, str] = {
    "rows": "a row's result depends on the other rows in its batch, as with batch statistics",
    "padding": "a row's result depends on its padding, which leaks in here",
    "cache": "it gives another result from the cache than from reading all the tokens",
}


def smaller_side(infos: Sequence[SideInfo]) -> int | None:
    """The one that runs fewer rows or positions at a time, if one does."""
    sizes = [info.settings.get("batch") for info in infos]
    caches = [info.settings.get("cache", "on") == "on" for info in infos]
    if all(sizes) or (any(sizes) and caches[0] != caches[1]):
        raise DivergenceError("Give batch= to one side only, and compare it apart from cache=.")
    if any(sizes):
        return int(bool(sizes[1]))
    return None if caches[0] == caches[1] else caches.index(True)


class _Uncontrolled:
    """The leader's passes are cut from a larger one, so the follower's control stands for both."""

    def __init__(self, info: SideInfo) -> None:
        self.info = info

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        pass


class _Controlled:
    def __init__(self, side: Side, leader: SideInfo) -> None:
        self.info, self._side, self._leader = side.info, side, leader

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        dtype = coarsest([done.noise_dtype, traits.noise_dtype(self._leader, done.recording.calls)])
        self._side.add_control(step, done.as_noisy_as(dtype), everywhere)


class Windowed:
    def __init__(self, context: Context, summary: Summary, sides: Sequence[Side], small: int) -> None:
        if not isinstance(follower := sides[small], LiveSide):
            raise DivergenceError(
                "A trace that was recorded with a cache cannot guide a side without one. "
                "Record with cache=off, or give both sides the same."
            )
        self._context, self._summary, self._small = context, summary, small
        self.leader, self.follower = sides[1 - small], follower
        judged: list[Judged] = [_Uncontrolled(self.leader.info), _Controlled(follower, self.leader.info)]
        judged = judged if small else judged[::-1]
        self._comparison = Comparison(summary, judged, context.writer, context.progress, 1 - small)
        self._carried: Recording | None = None

    def whole(self, step: int, source: Recording | None) -> Pass:
        """The leader's pass. Only the latest can be replayed."""
        writer, key = self._context.writer, Key(1 - self._small, step=step)
        self._context.progress(f"Side {key.side}, {self.leader.info.spec}")
        with writer.keeping(key):
            done = self.leader.run(step, source)
            if not step:
                self.leader.add_real_results(done, f"side {key.side}")
        if not done.can_lead:
            raise DivergenceError("A light trace cannot be cut down to the other side. Record it in full.")
        if not done.runner and step:  # a trace has its weights at the first step
            state = self.leader.run(0, None).recording.role("state")
            done.recording = replace(done.recording, entries=done.recording.entries + state)
        if done.runner and not writer.has(key):
            writer.add(key, done.recording)
        return done

    def judge(self, whole: Pass, part: Pass, window: Window, step: int, number: int = 0) -> None:
        """`number` counts the parts of a batch."""
        context, writer = self._context, self._context.writer
        if not step:
            self.follower.add_real_results(part, f"side {self._small}")
        leader = as_leader(whole, part.recording, window, writer)
        is_by_rows = len(window.rows) < window.all_rows
        if self._carried and not is_by_rows:
            _carry_cache(self._carried, leader.recording)
        reason: Reason = "cache" if not is_by_rows else "padding" if window.is_trimmed else "rows"

        def reword(found: Finding) -> Finding:
            if found.cause != "code":
                return found
            has_mask = reason == "padding" and _is_given_a_mask(
                whole.recording, CallKey(found.layer, found.call)
            )
            return replace(found, reason="ignored_mask" if has_mask else reason, detail=_DEPENDS[reason])

        ledger = Ledger(reword)
        compared = calls_with_values(leader.recording, whole.recording, ledger)
        judged = Step(step, number, [leader, part] if self._small else [part, leader], ledger, only=compared)
        self._comparison.judge_layers(judged)
        self._carried = judged.guided or part.recording
        key = Key(self._small, step=step, part=number)
        new = self._comparison.judge_results(judged)
        context.keep_evidence(new, key)
        writer.add(key, part.recording, "full" if new or not (step or number) else "checksum")


def _is_given_a_mask(recording: Recording, key: CallKey) -> bool:
    masks = {entry.tensor.checksum for entry in recording.role("batch") if "mask" in entry.path}
    given = (entry for entry in recording.role("input") if entry.slot.call_key == key)
    return any("mask" in e.path or e.tensor.dtype == "bool" or e.tensor.checksum in masks for e in given)


def _carry_cache(before: Recording, leader: Recording) -> None:
    """The guided pass starts from the cache that the last guided pass left, which inherits no error."""
    left = {
        entry.path: entry.tensor for entry in before.outputs() if entry.slot.is_carried and entry.tensor.ref
    }
    for entry in leader.role("batch"):
        if (tensor := left.get(entry.path)) and tensor.shape == entry.tensor.shape:
            entry.tensor = tensor


def calls_with_values(cut: Recording, whole: Recording, ledger: Ledger) -> set[CallKey]:
    """The other entries are the follower's own, so their equal bits are no evidence. The ledger is told."""
    compared = {e.slot.call_key for e in cut.role("output") if e.tensor.ref}
    compared |= {cut.calls[e.owner].key for e in cut.entries if e.is_own_work and e.tensor.ref}
    if others := [call.layer for call in cut.calls if call.key not in compared]:
        ledger.skip(listed(others), Gap.NOT_BY_ROW)
    shapes = {entry.path: entry.tensor.shape for entry in whole.outputs()}
    outputs = [entry for entry in cut.outputs() if not entry.slot.is_carried]
    lone = [entry for entry in outputs if not entry.tensor.ref]
    for entry in lone:
        # A loss is of the whole batch, and has the same shape for any part of it.
        is_a_statistic = shapes.get(entry.path) == entry.tensor.shape and len(lone) < len(outputs)
        ledger.skip(
            f"the model's output {entry.path}".strip(),
            Gap.OF_THE_WHOLE_BATCH if is_a_statistic else Gap.ROWS_NOT_TOLD_APART,
        )
    return compared


def compare_rows(context: Context, summary: Summary, sides: Sequence[Side], small: int) -> None:
    """One forward pass, in which a side has `batch=N`."""
    windowed, writer = Windowed(context, summary, sides, small), context.writer
    with writer.keeping(Key()):
        source = sides[0].batch(0) or windowed.follower.batch(0)
    windows = rows.windows_of(source, windowed.follower.info, writer)
    if not any(window.is_trimmed for window in windows):
        summary.skip("whether padding leaks", Gap.NO_PADDING)
    whole = windowed.whole(0, source)
    _require_rows_first(whole.recording)
    for number, window in enumerate(windows):
        context.progress(f"Side {small}, part {number + 1} of {len(windows)}")
        try:
            part = windowed.follower.run(0, rows.part_of(source, window, writer))
        except DivergenceError:
            if not window.is_trimmed:
                raise
            summary.skip("whether padding leaks", Gap.NEEDS_PADDING)
            window = Window(window.rows, window.all_rows)
            part = windowed.follower.run(0, rows.part_of(source, window, writer))
        windowed.judge(whole, part, window, 0, number)
        writer.clear_scratch()


def _require_rows_first(recording: Recording) -> None:
    shape, inputs = recording.role("batch")[0].tensor.shape[:2], recording.slots()
    for call in filter(traits.takes_positions_first, recording.calls):
        given = next((e for s, e in inputs.items() if s[:3] == (*call.key, "input")), None)
        if given and len(given.tensor.shape) == 3 and given.tensor.shape[:2] == shape != shape[::-1]:
            raise DivergenceError(
                f"batch= splits the first axis, and {call.layer or 'the model'} takes that for the sequence. "
                "Wrap the model so that it takes rows first."
            )
