"""A call's events, ready to be replayed: without the ops that no result depends on, and indexed by call."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from divergence.sides.torch.recorded.events import (
    CustomBackward,
    Enter,
    Event,
    Exit,
    Fetch,
    RecordedOp,
    Value,
    made_by,
    used_by,
    values_in,
)
from divergence.terms import CallKey


class OpSequence:
    """With an `obstacle`, none of it can be replayed."""

    def __init__(self, events: list[Event], obstacle: str | None) -> None:
        self.events, self.obstacle = _needed(events, ()), obstacle
        self.spans: dict[CallKey, range] = {}  # from each call's `Enter` to its `Exit`, both included
        entered: list[tuple[CallKey, int]] = []
        for position, event in enumerate(self.events):
            if isinstance(event, Enter):
                entered.append((event.call.key, position))
            elif isinstance(event, Exit):
                key, start = entered.pop()
                self.spans[key] = range(start, position + 1)

    @cached_property
    def last_uses(self) -> dict[Event, list[Value]]:
        """The values that can be let go after each event."""
        last = {value: event for event in self.events for value in (*made_by(event), *used_by(event))}
        found: dict[Event, list[Value]] = {}
        for value, event in last.items():
            found.setdefault(event, []).append(value)
        return found


def _needed(events: list[Event], results: Iterable[Value]) -> list[Event]:
    """Those that the layer boundaries and `results` depend on. What a hook only logs or saves is left out."""
    values = set(results)
    memories, kept = {value.memory for value in values}, []
    for event in reversed(events):
        if isinstance(event, RecordedOp):
            writes_needed_memory = any(value.memory in memories for value in event.written)
            is_needed = (
                event.is_always_needed or writes_needed_memory or not values.isdisjoint(made_by(event))
            )
            if is_needed and _is_never_filled(event):
                event.obstacle = "a kernel that is none of torch's ops computes a part of it"
        elif isinstance(event, CustomBackward):
            is_needed = not values.isdisjoint(event.outputs)
            event.events = _needed(event.events, values_in(event.input_gradients))
        else:
            is_needed = not isinstance(event, Fetch) or event.value in values
        if is_needed:
            kept.append(event)
            used = used_by(event)
            values.update(used)
            memories.update(value.memory for value in used)
    return kept[::-1]


def _is_never_filled(step: RecordedOp) -> bool:
    """Whether it only allocates, and no op writes there. Triton's kernels and C extensions do that unseen."""
    return step.allocates and not any(value.writes for value in made_by(step))
