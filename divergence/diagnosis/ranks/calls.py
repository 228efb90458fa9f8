"""Lines up the calls that the ranks of two launches make in one step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest

from divergence.diagnosis.ranks.editing import without
from divergence.diagnosis.ranks.group import ByRank
from divergence.sides.stored_ranks import Launch
from divergence.trace.schema import Grid, Recording

_Kind = tuple[int, str, bool]  # which model, which part of it, and whether a backward pass followed


@dataclass
class SharedCall:
    """One call of a model, as each side's ranks made it. A side that did not make it has none."""

    part: int
    sides: tuple[ByRank, ByRank]
    obstacle: str | None = None  # why only its weights and their gradients can be compared


def calls_of_step(launches: tuple[Launch, Launch], step: int) -> list[SharedCall]:
    """By kind and count, not by place: one rank may validate between two calls that all of them make."""
    a, b = (_by_kind(launch, step) for launch in launches)
    found = []
    for kind in {**b, **a}:
        mine, theirs = a.get(kind, []), b.get(kind, [])
        if kind[2] and mine and theirs and len(mine) != len(theirs):
            obstacle = (
                f"side 0 splits a step's batch into {len(mine)} calls and side 1 into {len(theirs)}; "
                "record both with the same gradient accumulation"
            )
            found.append(SharedCall(theirs[-1][0], (mine[-1][1], theirs[-1][1]), obstacle))
            continue
        not_made: tuple[int, ByRank] = 0, {}
        for first, second in zip_longest(mine, theirs, fillvalue=not_made):
            found.append(SharedCall(second[0] if second[1] else first[0], (first[1], second[1])))
    return sorted(found, key=lambda call: call.part)


def _by_kind(launch: Launch, step: int) -> dict[_Kind, list[tuple[int, ByRank]]]:
    """For each kind, its calls in order, each with its part on the first rank that made it."""
    found: dict[_Kind, list[tuple[int, ByRank]]] = {}
    for rank, side in launch.ranks.items():
        parts = sorted(part for at, part in side.calls if at == step)
        recordings = [side.recording(step, part) for part in parts]
        models = list(dict.fromkeys(recording.model for recording in recordings))
        accumulates = sum(recording.backward for recording in recordings) > 1
        counts: dict[_Kind, int] = {}
        for part, recording in zip(parts, recordings):
            kind = models.index(recording.model), recording.prefix, recording.backward
            calls, number = found.setdefault(kind, []), counts.get(kind, 0)
            calls += [(part, {})] if number == len(calls) else []
            counts[kind] = number + 1
            is_own_total = launch.size == 1 and not accumulates
            grid = recording.grid or Grid(launch.size, rank)
            calls[number][1][rank] = replace(_with_step_gradients(recording, is_own_total), grid=grid)
    return found


def _with_step_gradients(recording: Recording, is_own_total: bool) -> Recording:
    """With the step's reduced gradients as its parameter gradients, in place of the call's own."""
    if is_own_total and not recording.step_gradients:  # not a script's trace, or an older one
        return replace(recording, gradients_are_final=True)
    own = {entry.slot: entry for entry in recording.role("param_grad")}
    gradients = [
        replace(own.get(e.slot, e), tensor=e.tensor, alias_of=None) for e in recording.step_gradients
    ]
    rest = without(recording, own.keys())
    return replace(rest, entries=rest.entries + gradients, step_gradients=[])
