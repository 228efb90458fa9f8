"""Whether two sides were given the same batch and targets."""

from __future__ import annotations

from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.explain.lookalike import describe_batch, describe_targets
from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair, same
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.terms import LATER_LOSS
from divergence.trace import traits
from divergence.trace.schema import Entry, Recording, Stored


def is_cast(a: Stored, b: Stored, difference: Difference | None) -> bool:
    f = format_of(coarsest([a.dtype, b.dtype]))
    return a.dtype != b.dtype and difference is not None and difference.rel <= (2 * f.unit if f else 0)


def is_the_same_data(difference: Difference | None, tensor: Stored) -> bool:
    """But for its last bits, as another processor draws or resizes it. In 16 bits, those matter."""
    dtype = "float64" if tensor.dtype == "float64" else "float32" if format_of(tensor.dtype) else None
    return difference is not None and Limit.nominal(dtype).admits(difference)


def check(
    pair: Pair,
    batches: tuple[Recording, Recording] | None = None,
    carried: float = 0.0,
    versions_differ: bool = False,
) -> SetUp:
    """By default, of those that the pair ran on. Earlier calls may have `carried` them apart."""
    recordings = batches or (pair.sides[0].recording, pair.sides[1].recording)
    found, root = SetUp(), pair.sides[1].recording.calls[0]
    a, b = _comparable(recordings, batches is not None, bool(pair.step or pair.part))
    has_no_effect = batches is None and len(a) != len(b) and _outputs_agree(pair)
    lone = [_needless(pair, *sides, versions_differ, has_no_effect) for sides in ((a, b), (b, a))]
    for side, entries in enumerate(lone):
        if names := listed([entry.path for entry in entries if not traits.is_bookkeeping(entry.path)]):
            found.notes.append(f"Only side {side} is given {names}, which makes no difference.")
    a, b = _in_one_order(*([e for e in own if e not in left] for own, left in zip((a, b), lone)))
    plain = [_plain_values(r.structure) for r in recordings if batches and r.structure is not None]
    if len(plain) == 2 and plain[0] != plain[1]:
        found.add(pair, root, "inputs", "the arguments that are not tensors differ")
    elif len(a) != len(b):
        found.add(pair, root, "inputs", _how_counts_differ(a, b))
    for x, y in zip(a, b) if len(a) == len(b) else ():
        difference = pair.between(x.tensor, y.tensor, ulp=True, rows=True)
        if (
            same(x.tensor, y.tensor)
            or is_cast(x.tensor, y.tensor, difference)
            or _numbers_pads_otherwise(pair, x, y, versions_differ)
        ):
            continue
        if difference and format_of(x.tensor.dtype) and difference.gap <= carried:
            continue
        if is_the_same_data(difference, x.tensor):
            found.notes.append("The batches differ only in their last bits, so they count as the same data.")
            continue
        detail = _how_values_differ(pair, x, y, difference)
        call, what = (pair.whole_model, "the targets") if x.role == "target" else (root, f"input {x.path}")
        if x.path.startswith(LATER_LOSS):
            what += " of a later loss"
        found.add(pair, call, "inputs", detail, tensor=what, difference=difference)
        break
    return found


def _plain_values(structure: object) -> list[str]:
    if isinstance(structure, dict | list):
        items = structure.values() if isinstance(structure, dict) else structure
        return sorted(word for item in items for word in _plain_values(item))
    return [] if structure is None else [repr(structure)]


def _comparable(
    recordings: tuple[Recording, Recording], is_own_batch: bool, is_later: bool
) -> tuple[list[Entry], list[Entry]]:
    """Each side's batch and targets. Only a script's trace has the targets of its losses."""
    a, b = (r.role("batch", "target") for r in recordings)
    if is_own_batch or not all(r.holds_state for r in recordings):
        a, b = ([entry for entry in entries if entry.role == "batch" or not entry.path] for entries in (a, b))
    if is_later and not is_own_batch:
        a, b = ([entry for entry in entries if not entry.slot.is_carried] for entries in (a, b))
    shared = {e.slot for e in a} & {e.slot for e in b}
    a, b = (
        [e for e in entries if e.slot in shared or not e.path.startswith(LATER_LOSS)] for entries in (a, b)
    )
    return a, b


def _outputs_agree(pair: Pair) -> bool:
    outputs = [pair.difference(e.slot) for e in pair.sides[1].recording.outputs() if not e.slot.is_carried]
    return bool(outputs) and all(d and d.gap <= output_limit("float32") for d in outputs)


def _needless(
    pair: Pair, own: list[Entry], other: list[Entry], versions_differ: bool, has_no_effect: bool
) -> list[Entry]:
    """The inputs that only this side has, and that are no part of the data."""

    def is_needless(entry: Entry) -> bool:
        tensor = entry.tensor
        if versions_differ and (traits.is_bookkeeping(entry.path) or entry.slot.is_carried):
            return True
        if len(own) <= len(other) and not versions_differ:
            return False  # the other side may pass it by position
        if has_no_effect and not any(is_the_same_data(pair.between(tensor, e.tensor), tensor) for e in other):
            return True
        is_known = bool(tensor.ref or tensor.sketch)
        return is_known and traits.is_assumed_input(entry.path, tensor.size, pair.sketch(tensor).norm)

    theirs = {entry.slot for entry in other}
    return [e for e in own if e.role == "batch" and e.slot not in theirs and is_needless(e)]


def _numbers_pads_otherwise(pair: Pair, a: Entry, b: Entry, versions_differ: bool) -> bool:
    if not (traits.is_bookkeeping(a.path) and pair.padding and pair.padding.spans):
        return False
    if not (a.tensor.ref and b.tensor.ref):
        return versions_differ
    real, mine, theirs = pair.padding.real(), *(pair.store.get(entry.tensor).values() for entry in (a, b))
    return mine.shape == theirs.shape == real.shape and bool((mine == theirs)[real].all())


def _in_one_order(a: list[Entry], b: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Those whose names only one side has stay in their order, behind the others."""
    theirs = {entry.slot for entry in b}
    places = {entry.slot: place for place, entry in enumerate(a) if entry.slot in theirs}
    last = len(a)
    a, b = (sorted(side, key=lambda entry: places.get(entry.slot, last)) for side in (a, b))
    return a, b


def _how_counts_differ(a: list[Entry], b: list[Entry]) -> str:
    side = int(len(b) > len(a))
    fewer, more = ({entry.path for entry in entries} for entries in sorted((a, b), key=len))
    names = f"; only side {side} has {listed(sorted(more - fewer))}" if fewer < more else ""
    return f"side 0 has {len(a)} input and target tensors and side 1 has {len(b)}{names}"


def _how_values_differ(pair: Pair, a: Entry, b: Entry, difference: Difference | None) -> str:
    if difference and format_of(a.tensor.dtype) and Limit.nominal(a.tensor.dtype).admits(difference):
        return "the values differ only in their last bits, as if preprocessed with other kernels"
    if not (a.tensor.ref and b.tensor.ref):
        return "the values differ"
    # A model that computes its own loss is given the targets as an input.
    is_target = a.role == "target" or "label" in a.path or "target" in a.path
    describe = describe_targets if is_target else describe_batch
    return (
        describe(pair.store.get(a.tensor).values(), pair.store.get(b.tensor).values()) or "the values differ"
    )
