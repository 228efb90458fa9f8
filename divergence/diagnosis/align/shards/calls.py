"""Lines up the calls that the ranks of two launches make in one step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest

from divergence.diagnosis.align.shards.editing import without
from divergence.diagnosis.align.shards.group import ByRank
from divergence.sides.stored_ranks import Launch
from divergence.trace.schema import Grid, Recording

_Kind = tuple[int, str, bool]  # which model, which part of it, and whether a backward pass followed


@dataclass
class SharedCall:
    """One call of a model, as each side's ranks made it. A side that did not make it has none."""

    part: int
    sides: tuple[ByRank, ByRank]
    obstacle: str | None = None  # why only its weights and their gradients can be compared
    has_later_gradients: bool = False  # those of the step are with a later call of the same model

    @property
    def has_gradients(self) -> bool:
        return all(side and side[min(side)].role("param_grad") for side in self.sides)

    @property
    def is_backward(self) -> bool:
        return any(recording.backward for side in self.sides for recording in side.values())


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
        both = zip_longest(mine, theirs, fillvalue=not_made)
        calls = [
            SharedCall(second[0] if second[1] else first[0], (first[1], second[1])) for first, second in both
        ]
        for call in calls[:-1]:
            call.has_later_gradients = calls[-1].has_gradients
        found += calls
    return sorted(found, key=lambda call: call.part)


def _by_kind(launch: Launch, step: int) -> dict[_Kind, list[tuple[int, ByRank]]]:
    """For each kind, its calls in order, each with its part on the first rank that made it."""
    found: dict[_Kind, list[tuple[int, ByRank]]] = {}
    for rank, side in launch.ranks.items():
        parts = sorted(part for at, part in side.calls if at == step)
        recordings = [side.recording(step, part) for part in parts]
        models = list(dict.fromkeys(recording.model for recording in recordings))
        has_one_backward = sum(recording.backward for recording in recordings) == 1
        counts: dict[_Kind, int] = {}
        for part, recording in zip(parts, recordings):
            kind = models.index(recording.model), recording.prefix, recording.backward
            calls, number = found.setdefault(kind, []), counts.get(kind, 0)
            calls += [(part, {})] if number == len(calls) else []
            counts[kind] = number + 1
            # Only a script's trace has a grid and the step's gradients, and an older one has neither.
            is_own_total = (
                launch.size == 1 and has_one_backward and not (recording.grid or recording.loss_scale)
            )
            grid = recording.grid or Grid(launch.size, rank)
            calls[number][1][rank] = replace(_with_step_gradients(recording, is_own_total), grid=grid)
    return found


def _with_step_gradients(recording: Recording, is_own_total: bool) -> Recording:
    """With the step's reduced gradients as its parameter gradients, in place of the call's own."""
    if is_own_total:
        return replace(recording, gradients_are_final=True)
    own = {entry.slot: entry for entry in recording.role("param_grad")}
    gradients = [
        replace(own.get(e.slot, e), tensor=e.tensor, alias_of=None) for e in recording.step_gradients
    ]
    rest = without(recording, own.keys())
    return replace(rest, entries=rest.entries + gradients, step_gradients=[])
