"""For `repeat`: the calls whose own code changed on identical inputs, and none that only inherit."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from divergence.diagnosis.explain import causes
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import CallPhase, Ledger
from divergence.diagnosis.pair import Pair, same
from divergence.errors import ReplayError
from divergence.numerics.measure import Difference
from divergence.sides.base import Pass
from divergence.terms import TOTALS, CallKey, Phase
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Entry, Op


def _evidence(finding: Finding) -> tuple[object, ...]:
    return -finding.step, finding.cause == "random", finding.op is not None, finding.difference is not None


class RerunCheck:
    def __init__(self) -> None:
        self._found: dict[CallPhase, Finding] = {}
        self.spread: Difference | None = None  # the widest, over outputs and parameter gradients

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def ledger(self, pair: Pair) -> Ledger:
        """For two runs that part. Whatever differs and is no origin inherits from one."""
        ledger = Ledger()
        ledger.open_calls(pair)
        ledger.add(self.findings)
        for line in ledger.calls:
            ledger.inherit(line)
            if (finding := self._found.get(line)) and finding.difference:
                ledger.measure(line, finding.difference.rel)
        return ledger

    def _add(self, pair: Pair, call: Call, entry: Entry, measured: bool, op: Op | None = None) -> None:
        finding = pair.finding(
            call,
            entry.phase,
            "random",
            entry.slot,
            confirmed=True,
            difference=pair.difference(entry.slot, ulp=True) if measured else None,
            detail="it draws from a generator that no global seed reaches",
            order=pair.sides[1].order(call, entry.phase, None, entry.slot),
        )
        if entry.role != "draw":
            finding = replace(causes.varying(finding, call, op), source=(op and op.source) or call.source)
        known = self._found.get((call.key, entry.phase), finding)
        self._found[call.key, entry.phase] = max(known, finding, key=_evidence)

    def from_checksums(self, pair: Pair) -> None:
        """Two free runs: a call that got the same bits and gave other ones."""
        other, index = pair.sides

        def differs(entry: Entry) -> bool:
            return entry.slot in other.entries and not same(entry.tensor, other.entries[entry.slot].tensor)

        for (key, phase), entries in index.made.items():
            drawn = [e for e in index.operands(key, phase) if e.role == "draw" and phase == "forward"]
            changed = min(filter(differs, drawn + entries), key=lambda e: index.places[e.slot], default=None)
            if changed is None:
                continue
            operands = index.operands(key, phase, changed.slot)
            own_forward = index.made.get((key, "forward"), []) if phase == "backward" else []
            if not any(map(differs, operands + own_forward)):
                self._add(pair, index.calls[key], changed, measured=False)
        if not self._found:  # the optimizer, the loss, or a run that took another path altogether
            root = index.recording.calls[0]
            first = pair.first_difference or index.recording.entries[0]
            self._add(pair, index.calls.get(CallKey(first.layer, first.call), root), first, measured=False)

    def from_other_seeds(self, pair: Pair) -> None:
        """Two runs that differ only in the global seeds, of a model that repeats under one seed."""
        self.from_checksums(pair)
        detail = "it draws random numbers in eval mode, so two calls differ unless they are seeded alike"
        for place, finding in self._found.items():
            self._found[place] = replace(finding, reason="draws_in_eval", detail=detail, confirmed=True)

    def from_guided(self, pair: Pair, guided: Pass) -> None:
        recording = pair.sides[1].recording
        changed = [entry for entry in recording.entries if entry.own_error and not entry.own_error.identical]
        explained = {entry.point for entry in [*recording.outputs(), *changed] if entry.role not in TOTALS}
        for entry in changed:
            summed = entry.role in TOTALS and entry.point not in explained
            if not (entry.is_own_work or entry.role == "draw" or summed):
                continue
            call = recording.calls[0 if summed else entry.owner]
            known = self._found.get((call.key, entry.phase))
            if (
                known
                and known.difference
                and known.step <= pair.step
                and (known.op or known.cause == "random")
            ):
                continue
            op = _varying_op(guided, call, entry.phase) if entry.is_own_work else None
            if op or entry.phase == "forward" or (call.key, "forward") not in self._found:
                self._add(pair, call, entry, True, op)

    def widen(self, pair: Pair) -> None:
        recording = pair.sides[1].recording
        measured = [
            pair.difference(e.slot, ulp=True) for e in [*recording.outputs(), *recording.role("param_grad")]
        ]
        differing = [d for d in [*measured, self.spread] if d and not d.identical]
        self.spread = max(differing, key=lambda d: d.rel, default=None)


def _varying_op(guided: Pass, call: Call, phase: Phase) -> Op | None:
    with suppress(ReplayError):
        return next(iter(guided.inspect(call.key, phase == "backward", rerun=True).ops), None)
    return None


def other_loads(first: list[Entry], other: list[Entry]) -> list[Finding]:
    """The state that another process has loaded with other values, though the seeds were the same."""
    theirs, paths = {entry.slot: entry.tensor for entry in other}, dict[str, list[str]]()
    for entry in first:
        if entry.slot in theirs and not same(entry.tensor, theirs[entry.slot]):
            paths.setdefault(entry.layer, []).append(entry.path)
    detail = "each load of the model gives it other values, whatever the seed"
    return [
        Finding(
            layer,
            0,
            "setup",
            "weights_vary",
            confirmed=True,
            tensor=listed(names),
            detail=detail,
            order=order,
        )
        for order, (layer, names) in enumerate(paths.items())
    ]
