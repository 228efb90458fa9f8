"""What a joined recording holds besides its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from divergence.diagnosis.ranks.calls import ByRank
from divergence.numerics.formats import coarsest
from divergence.trace.schema import Grid, Recording


def add_facts_of_calls(whole: Recording, ranks: list[Recording]) -> None:
    """Add what the other ranks know of each call to the first one's recording."""
    by_key = [{call.key: call for call in recording.calls} for recording in ranks]
    for call in whole.calls:
        own = [calls[call.key] for calls in by_key]
        call.checked = all(each.checked for each in own)
        call.diagnoses = next((each.diagnoses for each in own if each.diagnoses), [])
        call.inner = coarsest(each.inner for each in own)
        call.ops = list(dict.fromkeys(op for each in own for op in each.ops))
    whole.unchecked = list(dict.fromkeys(item for recording in ranks for item in recording.unchecked))
    whole.notes = list(dict.fromkeys(note for recording in ranks for note in recording.notes))


def settle_facts_of_the_batch(
    wholes: list[Recording], sides: Sequence[ByRank], groups: list[dict[int, Grid]]
) -> None:
    """The loss, the padding and the kind of batch norm, none of which one rank's rows can give."""
    losses = product(*(_possible_losses(side, group) for side, group in zip(sides, groups)))
    nearest = min(losses, key=lambda both: abs(both[0] - both[1]), default=(None, None))
    has_all_rows = [all(grid.data_size == 1 for grid in group.values()) for group in groups]
    padding = next((whole.padding for whole, has_all in zip(wholes, has_all_rows) if has_all), None)
    for whole, loss, has_all in zip(wholes, nearest, has_all_rows):
        whole.loss, whole.control_loss = loss, None
        whole.padding = whole.padding if has_all else padding
    calls = [{call.key: call for call in whole.calls} for whole in wholes]
    for own, other in (calls, calls[::-1]):
        for key, call in own.items():
            if call.type == "SyncBatchNorm" and key in other and other[key].type.startswith("BatchNorm"):
                call.type = other[key].type


def _possible_losses(side: ByRank, group: dict[int, Grid]) -> list[float]:
    """The mean and the sum over the ranks that share the batch."""
    own = [side[rank].loss for rank, grid in group.items() if grid.model_place == 0]
    total = sum(loss for loss in own if loss is not None)
    return [] if None in own else [total / len(own), total]
