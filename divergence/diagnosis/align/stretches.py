"""What lies between pairs: the first model's tensors with no partner, by the pair that they lead to."""

from __future__ import annotations

from collections.abc import Collection

from divergence.diagnosis.align.by_value import first_holder
from divergence.diagnosis.index import Index


def stretches(index: Index, paired: Collection[int]) -> dict[int, list[int]]:
    """For each paired place, the places whose values are first seen again in it, in order."""
    recording, entries = index.recording, index.recording.entries
    known = {entries[place].tensor.checksum for place in paired}
    seen, found = set(paired), {}
    for place in sorted(paired):
        sources, waiting = [], [place]
        while waiting:
            entry = entries[waiting.pop()]
            operands = index.operands(recording.calls[entry.owner].key, "forward", entry.slot)
            for operand in operands if entry.owner >= 0 else ():
                source = first_holder(recording, index.places[operand.slot])
                if source not in seen and entries[source].tensor.checksum not in known:
                    seen.add(source)
                    waiting.append(source)
                    sources += [source] if entries[source].is_own_work else []
        found[place] = sorted(sources)
    return found
