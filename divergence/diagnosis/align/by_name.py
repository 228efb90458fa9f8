"""Lines up the layer calls of two recordings."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from divergence.terms import CallKey
from divergence.trace import traits
from divergence.trace.schema import Call, Recording, state_name


def renames(a: Recording, b: Recording) -> dict[str, str]:
    """Layers of `a` that `b` knows by another name: those of the same type, in the same place."""
    firsts = [[call for call in recording.calls if call.call == 0] for recording in (a, b)]
    names = [{call.layer for call in calls} for calls in firsts]
    shapes = [[(call.type, *sorted(call.arguments.items())) for call in calls] for calls in firsts]
    if [(c.layer, c.type) for c in firsts[0]] == [(c.layer, c.type) for c in firsts[1]]:
        return {}
    # In a Sequential, one inserted layer renumbers the rest, so a number is no name to rely on.
    tokens = [
        [
            (call.layer,)
            if call.layer in other and not any(map(str.isdigit, call.layer.split(".")))
            else shape
            for call, shape in zip(calls, kinds)
        ]
        for calls, kinds, other in zip(firsts, shapes, names[::-1])
    ]
    found = {}
    for tag, i, i_end, j, j_end in SequenceMatcher(None, tokens[0], tokens[1], autojunk=False).get_opcodes():
        if tag == "equal" or i_end - i == j_end - j:
            pairs = zip(firsts[0][i:i_end], firsts[1][j:j_end])
            found.update({x.layer: y.layer for x, y in pairs if x.type == y.type})
    changed = {old: new for old, new in found.items() if old != new}
    taken = set(changed.values())
    return {**changed, **{name: f"{name} (other)" for name in (names[0] & taken) - set(found)}}


def renamed(recording: Recording, names: dict[str, str]) -> Recording:
    if not names:
        return recording

    def state(name: str) -> str:
        layer, _, path = name.rpartition(".")
        return state_name(names.get(layer, layer), path)

    calls = [
        replace(c, layer=names.get(c.layer, c.layer), uses=list(map(state, c.uses))) for c in recording.calls
    ]
    entries = [replace(e, layer=names.get(e.layer, e.layer)) for e in recording.entries]
    return replace(recording, calls=calls, entries=entries)


@dataclass
class Structure:
    """How the calls of two recordings differ."""

    absorbed: dict[CallKey, CallKey] = field(default_factory=dict)  # run inside the other's fused parent
    extra: list[tuple[int, Call]] = field(default_factory=list)  # outermost calls that only this side makes
    reordered: list[Call] = field(default_factory=list)
    changed: set[CallKey] = field(default_factory=set)  # parents whose children differ


def structure(a: Recording, b: Recording) -> Structure:
    found = Structure()
    keyed = [{call.key: call for call in recording.calls} for recording in (a, b)]
    shared_children: list[dict[CallKey, list[CallKey]]] = [{}, {}]
    for side, recording in enumerate((a, b)):
        other = keyed[1 - side]
        opaque = {item.what for item in (a, b)[1 - side].unchecked}
        for call in recording.calls:
            if call.parent < 0:
                continue
            parent = recording.calls[call.parent].key
            if call.key in other:
                shared_children[side].setdefault(parent, []).append(call.key)
            elif parent in found.absorbed:
                found.absorbed[call.key] = found.absorbed[parent]
            elif parent in other and (call.layer in opaque or traits.hides_its_children(other[parent])):
                found.absorbed[call.key] = parent
            elif parent in other:
                found.extra.append((side, call))
                found.changed.add(parent)
    for parent, children in shared_children[0].items():
        theirs = shared_children[1].get(parent, [])
        if children != theirs and set(children) == set(theirs):
            found.reordered.append(keyed[0][parent])
    return found
