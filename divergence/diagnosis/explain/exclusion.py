"""Measures a quantised export with its costliest nodes in floating point."""

from __future__ import annotations

import math

from divergence.diagnosis.align.by_value import Match, first_holder, paired_outputs, run_with
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair
from divergence.errors import DivergenceError
from divergence.numerics.formats import format_of
from divergence.sides.base import Pass
from divergence.terms import Slot
from divergence.trace.result import Excluded, Ranked, costliest
from divergence.trace.schema import Stored


def measured(
    passes: list[Pass], match: Match, tensor_pairs: list[TensorPair], ranked: list[Ranked]
) -> Excluded | None:
    """The float model computes each such node's result, from what the quantised one would hand that node."""
    named = [
        tensor_pair
        for tensor_pair in tensor_pairs
        if tensor_pair.is_within_its_bits
        and tensor_pair.other.quantisation
        and tensor_pair.other.quantisation.layer
    ]
    layers = costliest(ranked, {tensor_pair.call.layer for tensor_pair in named})
    chosen = [tensor_pair for tensor_pair in named if tensor_pair.call.layer in layers]
    if not chosen or not all(done.runner for done in passes):
        return None
    exact: dict[Slot, Stored] = {}
    try:
        for tensor_pair in chosen:
            exact[tensor_pair.entry.slot] = _in_floating_point(passes, match, tensor_pair, exact)
        before, after = _output_error(passes, {}), _output_error(passes, exact)
    except DivergenceError:
        return None
    nodes = [
        tensor_pair.other.quantisation.layer or "" for tensor_pair in chosen if tensor_pair.other.quantisation
    ]
    return Excluded(list(dict.fromkeys(nodes)), before, after)


def _in_floating_point(
    passes: list[Pass], match: Match, tensor_pair: TensorPair, exact: dict[Slot, Stored]
) -> Stored:
    leader = passes[0].recording
    partners = {leader.entries[place].tensor.checksum: entry.slot for place, entry in match.pairs()}
    inputs = {
        leader.entries[first_holder(leader, place)].slot: partners[entry.tensor.checksum]
        for place, entry in enumerate(leader.entries)
        if entry.slot[:3] == (*tensor_pair.call.key, "input") and entry.tensor.checksum in partners
    }
    if not inputs:
        raise DivergenceError("what the node is given has no partner")
    handed = run_with(passes[1], {**dict.fromkeys(inputs.values()), **exact}, None, keeps=True).slots()
    given = {slot: exact.get(partner, handed[partner].tensor) for slot, partner in inputs.items()}
    result = leader.entries[tensor_pair.place].slot
    return run_with(passes[0], {**given, result: None}, None, keeps=True).slots()[result].tensor


def _output_error(passes: list[Pass], exact: dict[Slot, Stored]) -> float:
    leader = passes[0].recording
    right = {
        b.slot: a.tensor for a, b in paired_outputs(leader, passes[1].recording) if format_of(a.tensor.dtype)
    }
    outputs = run_with(passes[1], {**exact, **right}, leader.padding).outputs()
    return max((entry.own_error.rel for entry in outputs if entry.own_error), default=math.inf)
