"""Takes tensors and calls out of a recording, whose parts refer to each other by position."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from divergence.terms import CallKey, Slot
from divergence.trace.schema import Recording


def without(recording: Recording, slots: Collection[Slot], calls: Collection[CallKey] = ()) -> Recording:
    """A copy. A call takes the calls inside it along, and its caller comes to own what they made."""
    gone: list[bool] = []
    owners: list[int] = []  # for each call, its new position, or that of its nearest caller that stays
    staying = 0
    for call in recording.calls:
        gone.append(call.parent >= 0 and (call.key in calls or gone[call.parent]))
        owners.append(owners[call.parent] if gone[-1] else staying)
        staying += not gone[-1]
    keys = {call.key for call, is_gone in zip(recording.calls, gone) if is_gone}
    stays = [
        e.slot not in slots and (e.role in ("state", "param_grad", "update") or e.slot.call_key not in keys)
        for e in recording.entries
    ]
    places = [0, *accumulate(map(int, stays))]
    entries = [
        replace(
            entry,
            owner=owners[entry.owner] if entry.owner >= 0 else -1,
            alias_of=places[entry.alias_of] if entry.alias_of is not None and stays[entry.alias_of] else None,
        )
        for entry, kept in zip(recording.entries, stays)
        if kept
    ]
    kept_calls = [
        replace(
            c, parent=owners[c.parent] if c.parent >= 0 else -1, start=places[c.start], stop=places[c.stop]
        )
        for c, is_gone in zip(recording.calls, gone)
        if not is_gone
    ]
    used = [places[place] for place in recording.used_indices if stays[place]]
    return replace(recording, calls=kept_calls, entries=entries, used_indices=used)
