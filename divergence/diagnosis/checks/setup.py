"""Differences in set-up, which are settled before any kernel is blamed."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from divergence.diagnosis.align.by_name import Structure
from divergence.diagnosis.checks import configuration, inputs, one_sided
from divergence.diagnosis.checks.inputs import is_cast
from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.explain.lookalike import describe_weights
from divergence.diagnosis.index import listed
from divergence.diagnosis.pair import Pair, same
from divergence.numerics import thresholds
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import Limit, output_limit
from divergence.numerics.measure import Difference
from divergence.reasons import Reason
from divergence.terms import LAYER_PHASES, WRITTEN_BUFFER, CallKey, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, SideInfo, state_name


def check(
    pair: Pair,
    structure: Structure,
    infos: Sequence[SideInfo],
    loaded: Collection[Slot],
    shared_draws: bool,
    carried: float = 0.0,
) -> SetUp:
    """`loaded` is the state that must be equal. Earlier calls may have `carried` the batch apart."""
    found = inputs.check(pair, carried=carried, versions_differ=bool(configuration.other_versions(infos)))
    _overflowed_batch(pair, found)
    _weights(pair, structure, found, casts(infos), loaded)
    _modes(pair, structure, found)
    _structure(pair, structure, found)
    _arguments(pair, found)
    if not found.findings and not (structure.absorbed or pair.structure.absorbed or pair.index_flipped):
        one_sided.cut_gradients(pair, found)
    _draws(pair, found, shared_draws)
    one_sided.writes(pair, structure, found)
    one_sided.precision(pair, found, infos)
    return found


def casts(sides: Sequence[SideInfo]) -> tuple[str | None, str | None]:
    """The dtype that each side asked for, if any."""
    a, b = (coarsest([side.settings.get("dtype")]) for side in sides)
    return a, b


def _overflowed_batch(pair: Pair, found: SetUp) -> None:
    for a, b in pair.matched("input"):
        dtypes = a.tensor.dtype, b.tensor.dtype
        if (
            b.owner < 0
            and dtypes.count("float16") == 1
            and (apart := pair.difference(b.slot))
            and apart.nonfinite
        ):
            detail = "its values lie outside float16's range, so the cast made inf of them"
            finding = pair.finding(pair.shared[0], "setup", "overflow", b.slot, side=dtypes.index("float16"))
            found.findings.append(replace(finding, detail=detail, confirmed=True))


def _weights(
    pair: Pair,
    structure: Structure,
    found: SetUp,
    asked_for: tuple[str | None, str | None],
    loaded: Collection[Slot],
) -> None:
    states = [
        {(e.layer, e.path): e for e in side.recording.role("state") if e.slot in loaded}
        for side in pair.sides
    ]
    used = {name for side in pair.sides for call in side.recording.calls for name in call.uses}
    recomputed: list[str] = []
    lone_layers = {call.layer for _, call in structure.extra}
    differing: dict[str, list[tuple[Entry, str, Difference | None]]] = {}
    for key in {**states[0], **states[1]}:
        a, b = states[0].get(key), states[1].get(key)
        if a is None or b is None:
            inside = any(key[0] == layer or key[0].startswith(f"{layer}.") for layer in lone_layers)
            comparable = all(side.recording.holds_state for side in pair.sides) or "." not in key[1]
            if (entry := a or b) and state_name(*key) in used and comparable and not inside:
                differing.setdefault(key[0], []).append((entry, f"only side {int(a is None)} has it", None))
            continue
        difference = pair.between(a.tensor, b.tensor)
        if same(a.tensor, b.tensor) or (any(asked_for) and is_cast(a.tensor, b.tensor, difference)):
            continue
        if (
            difference
            and difference.rel < min(thresholds.LAST_BITS, Limit.nominal(a.tensor.dtype).rel)
            and a.tensor.dtype == b.tensor.dtype
        ):
            recomputed.append(state_name(*key))
            continue
        b = replace(b, unsaved=a.unsaved or b.unsaved)
        differing.setdefault(key[0], []).append((b, _how_weights_differ(pair, a, b, difference), difference))
    if recomputed:
        found.notes.append(
            f"{listed(recomputed)}: the last bits differ, as if each machine computed its own."
        )
    for layer, items in differing.items():
        _add_weights(pair, structure, found, layer, items)


def _how_weights_differ(pair: Pair, a: Entry, b: Entry, difference: Difference | None) -> str:
    if is_cast(a.tensor, b.tensor, difference):
        return f"side 0 holds them as {a.tensor.dtype} and side 1 as {b.tensor.dtype}"
    drawn = all(e.tensor.sketch for e in (a, b)) and a.tensor.shape == b.tensor.shape
    sketches = (pair.sketch(a.tensor).projections, pair.sketch(b.tensor).projections) if drawn else None
    return describe_weights(
        a.tensor, b.tensor, sketches, difference or Difference(), a.unsaved or b.unsaved, b.path
    )


def _add_weights(
    pair: Pair,
    structure: Structure,
    found: SetUp,
    layer: str,
    items: list[tuple[Entry, str, Difference | None]],
) -> None:
    """One finding for all that differs of a layer's state. It accounts for the calls that read that."""
    names = {state_name(layer, entry.path) for entry, _, _ in items}
    readers = [c for side in pair.sides for c in side.recording.calls if names.intersection(c.uses)]
    found.excused.update(structure.absorbed.get(c.key, c.key) for c in readers)
    unread = Call(layer, 0, "", start=readers[0].start if readers else pair.sides[1].recording.calls[0].stop)
    call = pair.sides[1].calls.get(CallKey(layer, 0), unread)
    first, detail, difference = items[0]
    reason: Reason = "weights"
    if first.unsaved:
        reason = "unsaved_weights"
    elif difference and difference.gap < thresholds.UNRELATED_WEIGHTS:
        reason = "changed_weights"
    paths = ", ".join(entry.path for entry, _, _ in items[:4]) + (" and more" if len(items) > 4 else "")
    found.add(pair, call, reason, detail, tensor=paths, difference=difference)


def _modes(pair: Pair, structure: Structure, found: SetUp) -> None:
    drawn = [
        {
            structure.absorbed.get(e.slot.call_key, e.slot.call_key)
            for e in side.recording.entries
            if e.role == "draw" or (e.role == "output" and e.path.startswith(WRITTEN_BUFFER))
        }
        for side in pair.sides
    ]
    one_sided_draws = drawn[0] ^ drawn[1]
    for call in pair.shared:
        matters = call.key in one_sided_draws or traits.arguments_make_mode_matter(call)
        if pair.sides[0].calls[call.key].training != call.training and matters:
            found.add(pair, call, "mode", mode_detail(call.training))
            found.excused.add(call.key)


def as_mode(finding: Finding, side_1: Call) -> Finding:
    """A layer's results differ, and its sides are in different modes."""
    return replace(finding, phase="setup", reason="mode", detail=mode_detail(side_1.training))


def mode_detail(side_1_trains: bool) -> str:
    side = int(side_1_trains)
    return f"it is in train mode on side {side} and in eval mode on side {1 - side}"


def _structure(pair: Pair, structure: Structure, found: SetUp) -> None:
    flipped = pair.index_flipped
    for side, call in structure.extra:
        parent = pair.sides[side].recording.calls[call.parent]
        other = pair.sides[1 - side].calls[parent.key]
        if parent.training != other.training:
            found.add(pair, call, "mode", f"it runs only on side {side}, where its parent is in another mode")
        elif not flipped:  # otherwise the routing differs, and what made it differ is the finding
            found.add(pair, call, "code", f"this call of a {call.type} happens only on side {side}")
    found.excused |= structure.changed
    for call in structure.reordered:
        children = pair.sides[1].children[call.key]
        given = [pair.difference(e.slot) for c in children for e in pair.sides[1].operands(c.key, "forward")]
        if any(d and d.rel > output_limit(pair.precision(call.key)) for d in given) and not flipped:
            found.add(pair, call, "code", "the sides call its children in different orders, on other inputs")
            found.excused |= {call.key, *(child.key for child in children)}


def _is_computed(pair: Pair, call: Call, name: str) -> bool:
    """Whether a float that a layer is given or keeps came from a tensor, and differs only as tensors do."""
    calls = pair.sides[1].recording.calls
    if not any(map(traits.reads_numbers, calls)):
        return False
    try:
        a, b = (float(side.calls[call.key].arguments[name]) for side in pair.sides)
    except ValueError:
        return False
    return math.isclose(a, b, rel_tol=output_limit(pair.coarsest_precision))


def _arguments(pair: Pair, found: SetUp) -> None:
    blamed = set()
    for call in pair.shared:
        other = pair.sides[0].calls[call.key]
        changes = {
            name: (other.arguments[name], value)
            for name, value in call.arguments.items()
            if other.arguments.get(name, value) != value and not _is_computed(pair, call, name)
        }
        if call.type != other.type and (call.builtin or other.builtin):
            changes = {"its class": (other.type, call.type)}
        phases = LAYER_PHASES[: 1 + call.builtin]
        made = [entry for phase in phases for entry in pair.sides[1].made.get((call.key, phase), [])]
        differences = (
            [d for entry in made if (d := pair.difference(entry.slot)) and not d.identical] if changes else []
        )
        if not differences or call.key in found.excused:
            continue  # the same, or it made no difference to a single bit
        # A flag or counter in the user's own class may be bookkeeping; only an effect makes it an argument.
        numeric = any("." in word or "e-" in word for words in changes.values() for word in words)
        rounding = Limit.nominal(pair.precision(call.key)).rel + thresholds.LAYER_GAIN * pair.inherited(
            call.key, "forward"
        )
        if call.builtin or numeric or max(d.rel for d in differences) > rounding:
            found.excused.add(call.key)
            if call.layer not in blamed:
                detail = "; ".join(
                    f"{n} is {a} on side 0 and {b} on side 1" for n, (a, b) in list(changes.items())[:3]
                )
                found.add(pair, call, "code", detail)
            blamed.add(call.layer)


def _draws(pair: Pair, found: SetUp, shared: bool) -> None:
    """Calls that drew different random numbers. Where draws are `shared`, only their count can differ."""
    for call in pair.shared:
        a, b = (
            [e.tensor for e in side.operands(call.key, "forward") if e.role == "draw"] for side in pair.sides
        )
        if any(traits.is_one_piece(side.calls[call.key]) for side in pair.sides):
            continue  # its draws cannot be seen
        if len(a) != len(b):
            detail = f"side 0 shows {len(a)} random draws here and side 1 shows {len(b)}"
        elif not shared and any(
            x.shape == y.shape and not same(x, y) and not is_cast(x, y, pair.between(x, y))
            for x, y in zip(a, b)
        ):
            detail = "the sides drew different random numbers"
        else:
            continue
        if call.key not in found.excused:
            found.findings.append(pair.finding(call, "forward", "seed", detail=detail, confirmed=True))
            found.excused.add(call.key)
