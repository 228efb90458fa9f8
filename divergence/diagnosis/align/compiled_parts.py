"""Where one side runs a layer as one piece, gives the other side's recording the same entries for it."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.index import Index
from divergence.numerics.formats import Array
from divergence.terms import LAYER_PHASES, CallKey
from divergence.trace import traits
from divergence.trace.schema import Entry, Recording, Store, Stored, state_name


def completed(recording: Recording, other: Recording, store: Store) -> Recording:
    """With the gradients and written state that `other`'s pieces have, gathered from the layers inside."""
    if not any(map(traits.is_one_piece, other.calls)):
        return recording
    mine, theirs, added = Index(recording), Index(other), []
    for position, call in enumerate(recording.calls):
        piece = theirs.calls.get(call.key)
        if piece and traits.is_one_piece(piece) and not traits.is_one_piece(call):
            added += _entries_of_a_piece(mine, theirs, position, store)
    by_slot = {entry.slot: entry for entry in added}
    entries = [by_slot.pop(entry.slot, entry) for entry in recording.entries]  # its own share of a gradient
    return replace(recording, entries=entries + list(by_slot.values()))


def _made(index: Index, keys: list[CallKey]) -> list[Entry]:
    return [entry for key in keys for phase in LAYER_PHASES for entry in index.made.get((key, phase), [])]


def _entries_of_a_piece(mine: Index, theirs: Index, position: int, store: Store) -> list[Entry]:
    key, added = mine.recording.calls[position].key, []
    made = _made(mine, _family(mine, key))
    in_order = sorted(made, key=lambda entry: mine.places[entry.slot])
    written = {_written_name(entry): entry for entry in in_order if entry.slot.is_written_state}
    totals = {
        e.point: e for e in reversed(theirs.recording.role("input", "param_grad")) if e.point is not None
    }
    gradients: dict[int | None, list[Entry]] = {}
    for entry in made:
        if entry.role == "grad":
            gradients.setdefault(entry.point, []).append(entry)
    for wanted in _made(theirs, [key]):
        if wanted.slot.is_written_state and wanted.slot not in mine.entries:
            if source := written.get(_written_name(wanted)):
                added.append(Entry(*wanted.slot, source.tensor, position, control=source.control))
        elif wanted.role == "grad" and wanted.point in totals:
            point = getattr(mine.entries.get(totals[wanted.point].slot), "point", None)
            parts = gradients.get(point, []) if point is not None else []
            if parts and (tensor := _sum(parts, store)):
                control = parts[0].control if len(parts) == 1 else None
                added.append(Entry(*wanted.slot, tensor, position, point=point, control=control))
    for output in mine.recording.role("output"):
        if output.slot.call_key == key and output.point in gradients:
            added += _from_outside(mine, output, gradients[output.point], store)
    return added


def _from_outside(index: Index, output: Entry, inside: list[Entry], store: Store) -> list[Entry]:
    """The gradient of an output that is also used inside the piece, without that use."""
    total = index.entries.get(output.slot.with_role("output_grad"))
    if total is None or output.point in {
        e.point for e in index.operands(output.slot.call_key, "forward") if e.role == "input"
    }:
        return []
    if upstream := index.entries.get(output.slot.with_role("upstream")):
        return [replace(total, tensor=upstream.tensor, alias_of=None, control=None)]
    if not total.tensor.ref or not (parts := _sum(inside, store)) or not parts.ref:
        return []
    outer = Array.rounded(store.get(total.tensor).wide() - store.get(parts).wide(), total.tensor.dtype)
    return [replace(total, tensor=store.put(outer, total.role), alias_of=None)]


def _family(index: Index, key: CallKey) -> list[CallKey]:
    return [key, *(each for child in index.children.get(key, []) for each in _family(index, child.key))]


def _written_name(entry: Entry) -> str:
    return state_name(entry.layer, entry.path.partition(".")[2])


def _sum(parts: list[Entry], store: Store) -> Stored | None:
    if len(parts) == 1:
        return parts[0].tensor
    if not all(part.tensor.ref and part.tensor.shape == parts[0].tensor.shape for part in parts):
        return None  # then the totals still show in the step's results
    total = store.get(parts[0].tensor).wide() + sum(store.get(part.tensor).wide() for part in parts[1:])
    return store.put(Array.rounded(total, parts[0].tensor.dtype), "grad")
