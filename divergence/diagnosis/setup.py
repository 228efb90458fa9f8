"""Differences in set-up, which are settled before any kernel is blamed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from divergence.diagnosis.lookalike import describe_batch, describe_weights
from divergence.diagnosis.pair import Pair, same
from divergence.numerics.formats import coarsest, format_of
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.terms import CallKey
from divergence.trace.result import Finding
from divergence.trace.schema import COMPILED, Call, Entry, Recording, SideInfo, Stored, state_name

_FIRST = {"inputs": 0, "weights": 1, "mode": 2, "code": 3}
_STAGE = 1e9


@dataclass
class SetUp:
    findings: list[Finding] = field(default_factory=list)
    excused: set[CallKey] = field(default_factory=set)  # calls whose results a finding here explains

    def add(self, pair: Pair, call: Call, cause: str, detail: str, **fields: object) -> None:
        order = _FIRST[cause] * _STAGE + call.start
        self.findings.append(
            pair.finding(call, "setup", cause, detail=detail, confirmed=True, order=order, **fields)
        )


def check(pair: Pair, *, weights: bool, asked_for: tuple[str | None, str | None] = (None, None)) -> SetUp:
    """Everything but the batch. `asked_for` has the dtype that each side cast its state to, if any."""
    found = SetUp()
    if weights:
        _weights(pair, found, asked_for)
    _modes(pair, found)
    _structure(pair, found)
    _arguments(pair, found)
    _cut_gradients(pair, found)
    return found


def casts(sides: Sequence[SideInfo]) -> tuple[str | None, str | None]:
    """The dtype that each side asked for, if any."""
    a, b = (coarsest([side.settings.get("dtype")]) for side in sides)
    return a, b


def _is_cast(a: Stored, b: Stored, difference: Difference | None) -> bool:
    f = format_of(coarsest([a.dtype, b.dtype]))
    return a.dtype != b.dtype and difference is not None and difference.rel <= (2 * f.unit if f else 0)


def _plain_values(structure: object) -> list[str]:
    if isinstance(structure, dict | list):
        items = structure.values() if isinstance(structure, dict) else structure
        return sorted(word for item in items for word in _plain_values(item))
    return [] if structure is None else [repr(structure)]


def inputs(pair: Pair, batches: tuple[Recording, Recording] | None = None) -> list[Finding]:
    """A finding if the batches or targets differ. By default, those that the pair ran on."""
    recordings = batches or (pair.sides[0].recording, pair.sides[1].recording)
    a, b = (r.role("batch", "target") for r in recordings)
    if {e.slot for e in a} == {e.slot for e in b}:
        b = sorted(b, key=lambda e: [x.slot for x in a].index(e.slot))
    found, root = SetUp(), pair.sides[1].recording.calls[0]
    plain = [_plain_values(r.structure) for r in recordings if batches and r.structure is not None]
    if len(plain) == 2 and plain[0] != plain[1]:
        found.add(pair, root, "inputs", "the arguments that are not tensors differ")
    elif len(a) != len(b):
        found.add(pair, root, "inputs", f"side 0 has {len(a)} input tensors and side 1 has {len(b)}")
    for x, y in zip(a, b) if len(a) == len(b) else ():
        difference = pair.between(x.tensor, y.tensor, ulp=True)
        if same(x.tensor, y.tensor) or _is_cast(x.tensor, y.tensor, difference):
            continue
        detail = "the values differ"
        if x.tensor.ref and y.tensor.ref:
            detail = (
                describe_batch(pair.store.get(x.tensor).values(), pair.store.get(y.tensor).values()) or detail
            )
        if difference and format_of(x.tensor.dtype) and Limit.nominal(x.tensor.dtype).admits(difference):
            detail = "the values differ only in their last bits, as if preprocessed with other kernels"
        what = "the targets" if x.role == "target" else f"input {x.path}"
        found.add(pair, root, "inputs", detail, tensor=what, difference=difference)
        break
    return found.findings


def _weights(pair: Pair, found: SetUp, asked_for: tuple[str | None, str | None]) -> None:
    states = [{(e.layer, e.path): e for e in side.recording.role("state")} for side in pair.sides]
    used = {name for side in pair.sides for call in side.recording.calls for name in call.uses}
    lone_layers = {call.layer for _, call in pair.structure.extra}
    differing: dict[str, list[tuple[Entry, str, Difference | None]]] = {}
    for key in {**states[0], **states[1]}:
        a, b = states[0].get(key), states[1].get(key)
        if a is None or b is None:
            inside = any(key[0] == layer or key[0].startswith(f"{layer}.") for layer in lone_layers)
            if (entry := a or b) and state_name(*key) in used and not inside:
                differing.setdefault(key[0], []).append((entry, f"only side {int(a is None)} has it", None))
            continue
        difference = pair.between(a.tensor, b.tensor)
        if same(a.tensor, b.tensor) or (any(asked_for) and _is_cast(a.tensor, b.tensor, difference)):
            continue
        drawn = all(e.tensor.sketch for e in (a, b)) and a.tensor.shape == b.tensor.shape
        sketches = (pair.sketch(a.tensor)[:-2], pair.sketch(b.tensor)[:-2]) if drawn else None
        detail = describe_weights(a.tensor, b.tensor, sketches, difference or Difference())
        if _is_cast(a.tensor, b.tensor, difference):
            detail = f"side 0 holds them as {a.tensor.dtype} and side 1 as {b.tensor.dtype}"
        differing.setdefault(key[0], []).append((b, detail, difference))
    calls = pair.sides[1].recording.calls
    for layer, items in differing.items():
        names = {state_name(layer, entry.path) for entry, _, _ in items}
        readers = [c for side in pair.sides for c in side.recording.calls if names.intersection(c.uses)]
        found.excused.update(pair.structure.absorbed.get(c.key, c.key) for c in readers)
        unread = Call(layer, 0, "", start=readers[0].start if readers else calls[0].stop)
        call = pair.sides[1].calls.get(CallKey(layer, 0), unread)
        _, detail, difference = items[0]
        paths = ", ".join(entry.path for entry, _, _ in items[:4]) + (" and more" if len(items) > 4 else "")
        found.add(pair, call, "weights", detail, tensor=paths, difference=difference)


def _mode_matters(pair: Pair, call: Call, drawing: set[CallKey]) -> bool:
    arguments = call.arguments if call.builtin else {}
    hidden_dropout = arguments.get("dropout", "0") not in ("0", "0.0") and arguments.get("num_layers") != "1"
    return call.key in drawing or arguments.get("track_running_stats") == "True" or hidden_dropout


def _modes(pair: Pair, found: SetUp) -> None:
    drawn = [
        {
            pair.structure.absorbed.get(key := CallKey(e.layer, e.call), key)
            for e in side.recording.role("draw")
        }
        for side in pair.sides
    ]
    for call in pair.shared:
        if pair.sides[0].calls[call.key].training != call.training and _mode_matters(
            pair, call, drawn[0] ^ drawn[1]
        ):
            found.add(pair, call, "mode", mode_detail(call), setting="mode")
            found.excused.add(call.key)


def mode_detail(side_1: Call) -> str:
    side = int(side_1.training)
    return f"it is in train mode on side {side} and in eval mode on side {1 - side}"


def _structure(pair: Pair, found: SetUp) -> None:
    flipped = _flipped(pair)
    for side, call in pair.structure.extra:
        parent = pair.sides[side].recording.calls[call.parent]
        other = pair.sides[1 - side].calls[parent.key]
        if parent.training != other.training:
            found.add(
                pair,
                call,
                "mode",
                f"it runs only on side {side}, where its parent is in another mode",
                setting="mode",
            )
        elif not flipped:  # otherwise the routing differs, and what made it differ is the finding
            found.add(pair, call, "code", f"this call of a {call.type} happens only on side {side}")
    found.excused |= pair.structure.changed
    for call in pair.structure.reordered:
        children = pair.sides[1].children[call.key]
        given = [pair.difference(e.slot) for c in children for e in pair.sides[1].operands(c.key, "forward")]
        if any(d and d.rel > output_limit(pair.precision(call.key)) for d in given) and not flipped:
            found.add(pair, call, "code", "the sides call its children in different orders, on other inputs")
            found.excused |= {call.key, *(child.key for child in children)}
    found.excused |= {c.key for side in pair.sides for c in side.recording.calls if COMPILED in c.ops}


def _cut_gradients(pair: Pair, found: SetUp) -> None:
    """A gradient that flows on one side only."""
    recordings = [side.recording for side in pair.sides]
    if found.findings or pair.structure.absorbed or _flipped(pair) or not all(r.backward for r in recordings):
        return
    if len({recording.input_has_gradient for recording in recordings}) > 1:
        return
    for side, recording in enumerate(recordings):
        other = pair.sides[1 - side]
        for entry in recording.role("grad"):
            key, tensor = CallKey(entry.layer, entry.call), entry.tensor
            if entry.slot in other.entries or key not in other.calls:
                continue
            if (
                entry.path.startswith(("input:", "child "))
                and (tensor.ref or tensor.sketch)
                and pair.sketch(tensor)[-2]
            ):
                call = pair.sides[side].calls[key]
                blamed = recording.calls[max(call.parent, 0)] if entry.path.startswith("input:") else call
                detail = f"only side {side} sends a gradient back through {key.layer or 'the model'}"
                found.add(
                    pair, blamed, "code", f"{detail}, as if the other detached or froze what is before it"
                )
                found.excused.add(blamed.key)
                return


def _flipped(pair: Pair) -> bool:
    return any(not same(a.tensor, b.tensor) for a, b in pair.matched("index"))


def _arguments(pair: Pair, found: SetUp) -> None:
    blamed = set()
    for call in pair.shared:
        other = pair.sides[0].calls[call.key]
        changes = {
            name: (other.arguments[name], value)
            for name, value in call.arguments.items()
            if other.arguments.get(name, value) != value
        }
        if call.type != other.type and (call.builtin or other.builtin):
            changes = {"its class": (other.type, call.type)}
        phases = ("forward", "backward")[: 1 + call.builtin]
        made = [entry for phase in phases for entry in pair.sides[1].made.get((call.key, phase), [])]
        differences = (
            [d for entry in made if (d := pair.difference(entry.slot)) and not d.identical] if changes else []
        )
        if not differences or call.key in found.excused:
            continue  # the same, or it made no difference to a single bit
        # A flag or counter in the user's own class may be bookkeeping; only an effect makes it an argument.
        numeric = any("." in word or "e-" in word for words in changes.values() for word in words)
        rounding = Limit.nominal(pair.precision(call.key)).rel + 32 * pair.inherited(call.key, "forward")
        if call.builtin or numeric or max(d.rel for d in differences) > rounding:
            found.excused.add(call.key)
            if call.layer not in blamed:
                detail = "; ".join(
                    f"{n} is {a} on side 0 and {b} on side 1" for n, (a, b) in list(changes.items())[:3]
                )
                found.add(pair, call, "code", detail)
            blamed.add(call.layer)


def draws(pair: Pair, excused: set[CallKey], shared: bool) -> list[Finding]:
    """Calls that drew different random numbers. Where draws are `shared`, only their count can differ."""
    findings = []
    for call in pair.shared:
        a, b = (
            [e.tensor for e in side.operands(call.key, "forward") if e.role == "draw"] for side in pair.sides
        )
        if len(a) != len(b):
            detail = f"side 0 shows {len(a)} random draws here and side 1 shows {len(b)}"
        elif not shared and any(
            x.shape == y.shape and not same(x, y) and not _is_cast(x, y, pair.between(x, y))
            for x, y in zip(a, b)
        ):
            detail = "the sides drew different random numbers"
        else:
            continue
        if call.key not in excused:
            findings.append(
                pair.finding(call, "forward", "random", detail=detail, confirmed=True, setting="seed")
            )
            excused.add(call.key)
    return findings
