"""`--generate`: both sides write their tokens unwatched, and the steps that matter are then run watched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from divergence.diagnosis.checks.tokens import TokenCheck
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.sides import rows
from divergence.sides.base import Prompting, Side
from divergence.sides.generating import GeneratingSide
from divergence.sides.stored import StoredSide
from divergence.sides.windows import Window
from divergence.trace.generation import Generation
from divergence.trace.schema import Call, Key, Recording, Store
from divergence.workloads.context import Context
from divergence.workloads.steps import compare_steps
from divergence.workloads.windowed import Windowed, smaller_side


def usual_steps(count: int) -> tuple[int, ...]:
    """The prompt, the first step on a cache, and the one with the longest."""
    return tuple(sorted({0, min(1, count - 1), count - 1}))


def head_of(recording: Recording) -> Call:
    """The call that made the logits."""
    logits = next((entry for entry in recording.outputs() if len(entry.tensor.shape) > 1), None)
    if logits is None:
        return recording.calls[0]
    call = recording.calls[max(recording.first_of(logits).owner, 0)]
    return replace(call, layer=recording.named(call.layer))


def compare(context: Context, summary: Summary, sides: Sequence[Side], prompt: Recording, lead: int) -> None:
    """Side 1 is given side 0's tokens, so that every step can be compared. Side 0 may be a trace."""
    small = smaller_side([side.info for side in sides])
    by_cache = small is not None and not sides[small].info.settings.get("batch")
    asked = Prompting(None, usual_steps(summary.result.header.generate or 1), whole=by_cache)
    first = _generation(context, sides[0], prompt, asked)
    asked = replace(asked, forced=first.tokens)
    judge = TokenCheck(summary, first, _generation(context, sides[1], prompt, asked), forced=True)
    steps = judge.steps_that_matter(with_last=not by_cache)
    if isinstance(sides[0], StoredSide):
        steps = sorted({*sides[0].steps} & {*steps} if by_cache else sides[0].steps)
    for side in sides:
        if isinstance(side, GeneratingSide) and not side.info.settings.get("batch"):
            side.keep(prompt, asked, range(max(steps) + 1) if by_cache else steps)
    if small is None:
        compare_steps(context, summary, sides, ((step, 0) for step in steps), lead)
    elif by_cache:
        steps = list(range(max(steps) + 1))
        _with_and_without_cache(Windowed(context, summary, sides, small), steps)
    else:
        _by_rows(context, Windowed(context, summary, sides, small), prompt, asked, steps)
    judge.settle(steps, head_of(context.writer.recording(Key(1 if small is None else small))))
    note_steps(summary, steps, len(judge.errors))


def note_steps(summary: Summary, steps: Sequence[int], count: int) -> None:
    if len(steps) < count:
        summary.note(
            f"The layers were compared at steps {listed(list(map(str, steps)), 8)}. "
            "At the other steps, only the logits were."
        )


def _generation(context: Context, side: Side, prompt: Recording, asked: Prompting) -> Generation:
    if isinstance(side, StoredSide):
        return side.generation()
    assert isinstance(side, GeneratingSide)
    context.progress(f"Generating on {side.info.spec}")
    if not side.info.settings.get("batch"):
        return side.generate(prompt, asked)
    joined = Generation()
    for window in sorted(
        rows.windows_of(prompt, side.info, context.writer), key=lambda window: window.rows.start
    ):
        part = _generate_rows(side, prompt, window, replace(asked, keep=()), context.writer)
        joined = replace(part, rows=joined.rows + part.rows, words=joined.words | part.words)
    return joined


def _generate_rows(
    side: GeneratingSide, prompt: Recording, window: Window, asked: Prompting, store: Store
) -> Generation:
    forced = asked.forced and [asked.forced[row] for row in window.rows]
    return side.generate(rows.part_of(prompt, window, store), replace(asked, forced=forced))


def _ids(batch: Recording) -> tuple[int, ...]:
    """The shape of the tokens that one step reads."""
    shapes = {entry.path: entry.tensor.shape for entry in batch.role("batch")}
    return shapes.get("decoder_input_ids") or shapes.get("input_ids") or next(iter(shapes.values()))


def _with_and_without_cache(windowed: Windowed, steps: list[int]) -> None:
    """The last step without a cache holds every earlier one, so each cached step is cut from that."""
    whole = windowed.whole(steps[-1], None)
    (count, length), stop = _ids(whole.recording)[:2], 0
    for step in steps:
        part = windowed.follower.run(step, None)
        start, stop = stop, length - (steps[-1] - step)
        start = max(start, 0) if _ids(part.recording)[1] < stop else 0  # a model may have no cache to use
        windowed.judge(whole, part, Window(range(count), count, range(start, stop), length), step)


def _by_rows(
    context: Context, windowed: Windowed, prompt: Recording, asked: Prompting, steps: list[int]
) -> None:
    follower, writer = windowed.follower, context.writer
    if not isinstance(follower, GeneratingSide) or asked.forced is None:
        raise DivergenceError("batch= is for a side that runs here.")
    for number, window in enumerate(rows.windows_of(prompt, follower.info, writer)):
        longest = max(len(asked.forced[row]) for row in window.rows)
        own = tuple(step for step in steps if step < longest)
        _generate_rows(follower, prompt, window, replace(asked, keep=own), writer)
        for step in own:
            whole, part = windowed.whole(step, None), follower.run(step, None)
            grown = window if "decoder_input_ids" in _paths(part.recording) else _grown(window, step)
            windowed.judge(whole, part, grown, step, number)
            writer.clear_scratch()


def _paths(recording: Recording) -> list[str]:
    return [entry.path for entry in recording.role("batch")]


def _grown(window: Window, tokens: int) -> Window:
    positions = range(window.positions.start, window.positions.stop + tokens)
    return replace(window, positions=positions, length=window.length + tokens)


class OfTraces:
    """The generations of two traces. Neither was given the other's tokens, so all ends where they part."""

    def __init__(self, summary: Summary, a: StoredSide, b: StoredSide) -> None:
        self._summary, self._first = summary, a
        self._judges: list[tuple[TokenCheck, list[tuple[int, int]]]] = []
        self._last: tuple[int, int] | None = None  # the call after which the sides' inputs differ
        generations = a.trace.header.generations, b.trace.header.generations
        for number, (mine, theirs) in enumerate(zip(*generations)):
            if mine.prompt != theirs.prompt or len(mine.rows) != len(theirs.rows):
                summary.skip(
                    f"generation {number}", Gap.AFTER_THE_PARTING if self.have_parted else Gap.OTHER_PROMPTS
                )
                continue
            if (mine.options.get("use_cache") == "False") != (theirs.options.get("use_cache") == "False"):
                summary.skip(f"the layers of generation {number}", Gap.ONE_CACHE)
                self._last = -1, 0
            is_script = a.trace.header.command == "run"
            calls = mine.calls if is_script else [(step, 0) for step in range(mine.steps)]
            self._judges.append((judge := TokenCheck(summary, mine, theirs, False, number), calls))
            if self._last is None and judge.first_parting is not None and judge.first_parting < len(calls):
                self._last = calls[judge.first_parting]
        if len(generations[0]) != len(generations[1]) and all(generations) and not self.have_parted:
            summary.skip("the later generations", Gap.ONE_TRACE)

    @property
    def have_parted(self) -> bool:
        return any(judge.first_parting is not None for judge, _ in self._judges)

    @property
    def last_step(self) -> int | None:
        """After this step of the scripts, their models are given other tokens."""
        if self._last is not None:
            return self._last[0]
        parted = (
            judge.place(judge.first_parting)[0]
            for judge, _ in self._judges
            if judge.first_parting is not None
        )
        return next(parted, None)

    def is_alike_at(self, call: tuple[int, int]) -> bool:
        return self._last is None or call <= self._last

    def settle(self, compared: list[tuple[int, int]]) -> None:
        vouched, recorded = 0.0, self._first.calls
        for judge, calls in self._judges:
            steps = [step for step, call in enumerate(calls) if call in compared]
            call = calls[0] if calls and calls[0] in recorded else max(recorded)
            judge.settle(steps, head_of(self._first.recording(*call)), vouched)
            vouched = judge.vouched
        if self.have_parted:
            self._summary.skip("the tokens after the first that differs", Gap.AFTER_THE_PARTING)
