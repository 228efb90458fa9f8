"""Layouts that cannot be put together, since nothing says how their weights are shared out."""

from __future__ import annotations

from collections.abc import Sequence

from divergence.diagnosis.align.shards.group import ByRank
from divergence.diagnosis.index import listed
from divergence.trace import traits
from divergence.trace.schema import Recording, Stored, state_name


def _weights(recording: Recording) -> dict[str, Stored]:
    return {state_name(entry.layer, entry.path): entry.tensor for entry in recording.role("state")}


def unreadable(sides: Sequence[ByRank]) -> tuple[str, str] | None:
    """What cannot be read, and why."""
    weights = [[_weights(recording) for recording in side.values()] for side in sides]
    for side, (own, other) in enumerate((weights, weights[::-1])):
        if any(each.keys() != own[0].keys() for each in own):
            reason = (
                f"its ranks hold different layers, as the stages of a pipeline do; {traits.READABLE_LAYOUTS}"
            )
            return f"the sharding of side {side}", reason
        if len(own) > 1 and (names := [name for name in own[0] if _is_cut(name, own, other[0])]):
            reason = (
                "each rank has a plain tensor that does not say which part it is, as with "
                f"{traits.UNREADABLE_LAYOUTS}; {traits.READABLE_LAYOUTS}"
            )
            return f"the sharding of {listed(names)} on side {side}", reason
    return None


def _is_cut(name: str, ranks: list[dict[str, Stored]], other: dict[str, Stored]) -> bool:
    """Whether a plain weight differs from rank to rank, and the other side has none of its shape."""
    pieces, whole = [weights[name] for weights in ranks], other.get(name)
    shape = whole and (whole.shard.shape if whole.shard else whole.shape)
    if traits.holds_many_weights(name):
        return True
    if any(piece.shard for piece in pieces) or all(piece.shape == shape for piece in pieces):
        return False
    return len({piece.checksum for piece in pieces}) > 1 or not any(piece.size for piece in pieces)
