"""What two joined recordings hold besides their entries."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from divergence.diagnosis.align.shards.group import Group
from divergence.diagnosis.align.shards.matching import RowAssignment, closest
from divergence.diagnosis.align.shards.readings import RankTensor, Sketches
from divergence.diagnosis.index import Index
from divergence.numerics.formats import coarsest
from divergence.terms import Slot
from divergence.trace import traits
from divergence.trace.schema import Recording, Stored


def add_other_facts(
    wholes: list[Recording],
    groups: Sequence[Group],
    originals: Sequence[Index],
    sharing: Sequence[RowAssignment],
    sketches: Sketches,
) -> None:
    """So far, `wholes` have those of each side's first rank."""
    computed = _computed(groups, sharing, sketches)
    losses = product(*map(_possible_losses, groups))
    nearest = min(losses, key=lambda both: abs(both[0] - both[1]), default=(None, None))
    # One rank's padding says nothing of the other ranks' rows.
    padding = next((group.first.padding for group in groups if group.data_size == 1), None)
    for side, (whole, group) in enumerate(zip(wholes, groups)):
        ranks = list(group.recordings.values())
        _merge_calls(whole, ranks, originals[1 - side])
        whole.computed = {name: both[side] for name, both in computed.items()}
        whole.loss, whole.control_loss = nearest[side], None
        whole.padding = whole.padding if group.data_size == 1 else padding
        whole.unchecked = list(dict.fromkeys(item for recording in ranks for item in recording.unchecked))
        whole.notes = list(dict.fromkeys(note for recording in ranks for note in recording.notes))


def _merge_calls(whole: Recording, ranks: list[Recording], other_side: Index) -> None:
    by_key = [{call.key: call for call in recording.calls} for recording in ranks]
    for call in whole.calls:
        own, theirs = [calls[call.key] for calls in by_key], other_side.calls.get(call.key, call)
        unlike = (c for c in own if (c.training, c.arguments) != (theirs.training, theirs.arguments))
        odd_one = next(unlike, call)
        call.training, call.arguments = odd_one.training, odd_one.arguments
        call.checked = all(each.checked for each in own)
        call.diagnoses = next((each.diagnoses for each in own if each.diagnoses), [])
        call.inner = coarsest(each.inner for each in own)
        call.ops = list(dict.fromkeys(op for each in own for op in each.ops))
        if traits.is_the_same_across_ranks(call, theirs):
            call.type = theirs.type


def _possible_losses(group: Group) -> list[float]:
    """The mean and the sum over the ranks that share the batch."""
    own = [group.recordings[rank].loss for rank, grid in group.grids.items() if grid.model_place == 0]
    total = sum(loss for loss in own if loss is not None)
    return [] if None in own or not own else [total / len(own), total]


def _computed(
    groups: Sequence[Group], sharing: Sequence[RowAssignment], sketches: Sketches
) -> dict[str, list[Stored]]:
    """What the scripts made of the outputs, where every rank made it, and not as a statistic of its rows."""
    found, every = {}, [r.computed for group in groups for r in group.recordings.values()]
    for name in (name for name in every[-1] if all(name in each for each in every)):
        a, b = (
            [
                RankTensor(rank, grid, group.recordings[rank].computed[name])
                for rank, grid in group.grids.items()
            ]
            for group in groups
        )
        match = closest(Slot("", 0, "output", name), (a, b), sharing, sketches)
        if match and all(
            group.data_size == 1 or reading.how.guess.data.kind == "shard"
            for group, reading in zip(groups, match.readings)
        ):
            found[name] = [copy.stored() for copy in match.copies]
    return found
