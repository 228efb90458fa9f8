"""From the pairs of two models to findings, a ledger and a ranking."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from divergence.diagnosis.align.by_value import (
    LineUp,
    Match,
    as_its_partner,
    first_holder,
    in_the_shape_of,
    paired_outputs,
)
from divergence.diagnosis.align.cut_search import MOST_CUTS
from divergence.diagnosis.checks import coverage, float64, inputs, results
from divergence.diagnosis.checks.results import ResultCheck
from divergence.diagnosis.checks.tolerance import hold_to_tolerance
from divergence.diagnosis.checks.two_models import quantised
from divergence.diagnosis.checks.two_models.findings import Findings
from divergence.diagnosis.checks.two_models.gradients import GradientPairs
from divergence.diagnosis.checks.two_models.search import searched
from divergence.diagnosis.checks.two_models.tensor_pairs import (
    TensorPair,
    TensorPairCheck,
    differs_beyond_a_cast,
)
from divergence.diagnosis.explain import exclusion, ranking, rounding
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import output_limit
from divergence.sides.base import Pass
from divergence.sides.matching import is_boundary
from divergence.terms import ADDED_LOSS, CallKey, Role, Slot
from divergence.trace import traits
from divergence.trace.result import Finding, Partners
from divergence.trace.schema import Entry, Recording, Store, Stored

_UNGUIDED = "Side 1 is a trace, so a fault that moves the outputs no more than rounding does is not found."


def differ_in_form(a: Recording, b: Recording) -> bool:
    """A model that is compiled on one side has the same form."""
    if any(traits.is_one_piece(call) and not call.quantisation for call in (*a.calls, *b.calls)):
        return a.calls[0].type != b.calls[0].type
    return [(call.type, call.quantisation) for call in a.calls] != [(c.type, c.quantisation) for c in b.calls]


class TwoModels:
    """Side 0's pass must carry a rounding control. Findings have its names."""

    def __init__(
        self, summary: Summary, passes: list[Pass], store: Store, progress: Callable[[str], None]
    ) -> None:
        self._summary, self._passes, self._store, self._progress = summary, passes, store, progress
        self._a, self._b = passes[0].recording, passes[1].recording
        self._line_up = LineUp(passes, store)
        self._pair_check = TensorPairCheck(self._line_up, passes, store)
        self._is_dump = traits.is_dump(passes[1].info)

    def judge(self, asked: tuple[str, ...]) -> list[Finding]:
        line_up = self._line_up
        self._progress("Lining the models up")
        if not (line_up.is_guided or self._have_one_batch()):
            raise DivergenceError(
                "The traces are of two models and two batches. Record both with the same --input."
            )
        forced = line_up.quantised_by_name() | line_up.asked_for(asked)
        match = line_up.run(forced)
        reweighted = self._with_other_weights()
        if line_up.is_guided:
            forced = {**self._by_name(reweighted), **forced}
            match = line_up.run(forced) if forced != match.forced else match
        if line_up.is_guided or not (reweighted or any(call.quantisation for call in self._b.calls)):
            match = searched(line_up, self._pair_check, match, self._progress)
        if len(match.forced) - len(forced) >= MOST_CUTS and line_up.open_ends(match):
            self._summary.skip("the later layers", Gap.SEARCH_ENDED, count=MOST_CUTS)
        return self.judge_pairs(match, asked, reweighted)

    def judge_pairs(
        self, match: Match, asked: tuple[str, ...], reweighted: dict[str, list[Entry]]
    ) -> list[Finding]:
        line_up, pair_check, summary = self._line_up, self._pair_check, self._summary
        pair, ledger = self._ledger(match)
        judged = pair_check.judge(match)
        _enter(ledger, judged)
        if loose := [
            tensor_pair.call.layer
            for tensor_pair in judged
            if tensor_pair.is_rounding and tensor_pair.place in pair_check.not_replayed
        ]:
            ledger.skip(f"small faults in {listed(loose)}", Gap.ONLY_THE_CONTROL)
        as_shipped = float64.optimisation_faults(
            [self._a, self._b], lambda side, node: self._name_for(node, match) if side else node
        )
        ledger.add(quantised.without_slight_overflow(as_shipped, pair, ledger))
        guided = match.recording if line_up.is_guided and not self._is_dump else None
        ranked = ranking.ranking(
            self._passes[0], guided, judged, bool(reweighted), self._store, self._progress
        )
        summary.result.ranking = ranked
        ledger.add(Findings(line_up, self._passes, match, self._store, reweighted).of(judged, ranked))
        ledger.add(self._other_dropout(pair))
        excluded = exclusion.measured(self._passes, match, judged, ranked)
        quantised.add_finding(
            ledger, self._passes, judged, ranked, pair, bool(line_up.open_ends(match)), excluded
        )
        if not line_up.is_guided:
            ledger.note(_UNGUIDED)
        self._settle(pair, ledger, match)
        summary.result.pairing = self._pairing(match, asked, judged)
        return summary.add(pair, ledger)

    def _have_one_batch(self) -> bool:
        mine, theirs = (side.role("batch") for side in (self._a, self._b))
        pair = Pair(self._a, self._b, self._store)
        return len(mine) == len(theirs) and all(
            any(
                inputs.is_the_same_data(pair.between(a.tensor, b.tensor), a.tensor)
                or a.tensor.checksum == b.tensor.checksum
                for b in theirs
            )
            for a in mine
        )

    def _with_other_weights(self) -> dict[str, list[Entry]]:
        """For two checkpoints of one model: the state that differs, by layer."""
        if [call.key for call in self._a.calls] != [call.key for call in self._b.calls] or differ_in_form(
            self._a, self._b
        ):
            return {}
        theirs, found = {entry.slot: entry for entry in self._b.role("state")}, dict[str, list[Entry]]()
        pair = Pair(self._a, self._b, self._store)
        for entry in self._a.role("state"):
            if (other := theirs.get(entry.slot)) and differs_beyond_a_cast(pair, entry.tensor, other.tensor):
                found.setdefault(entry.layer, []).append(entry)
        return found

    def _by_name(self, reweighted: dict[str, list[Entry]]) -> dict[Slot, int | None]:
        """What is known to differ is paired by its name: the work of layers that read other weights."""
        names = {f"{e.layer}.{e.path}".lstrip(".") for entries in reweighted.values() for e in entries}
        theirs = self._b.slots()
        return {
            entry.slot: place
            for place, entry in enumerate(self._a.entries)
            if is_boundary(entry) and entry.is_own_work and entry.slot in theirs
            if names.intersection(self._a.calls[entry.owner].uses)
        }

    def _name_for(self, layer: str, match: Match) -> str:
        """The first model's layer whose result one of the second's makes, or next leads to."""
        entries = match.recording.entries
        start = next(
            (n for n, entry in enumerate(entries) if (entry.layer, entry.role) == (layer, "output")), 0
        )
        place = next((entry.partner for entry in entries[start:] if entry.partner is not None), None)
        return "" if place is None else self._a.calls[max(self._a.entries[place].owner, 0)].layer

    def _ledger(self, match: Match) -> tuple[Pair, Ledger]:
        """Both free passes under the first model's names, with only the tensors that have a partner."""
        free, shipped = self._b.slots(), self._b.as_shipped().slots()
        partners = {place: entry for place, entry in reversed(list(match.pairs())) if entry.slot in free}
        by_slot = {a.slot: b for a, b in paired_outputs(self._a, self._b)}
        for entry in (entry for entry in self._a.role("output") if entry.slot.is_written_state):
            other = free.get(entry.slot._replace(layer=self._line_up.names.get(entry.layer, "")))
            by_slot.update({entry.slot: other} if other and other.tensor.shape == entry.tensor.shape else {})
        entries = []
        for place, entry in enumerate(self._a.entries):
            partner = partners.get(first_holder(self._a, place)) if is_boundary(entry) else None
            if other := by_slot.get(entry.slot):
                tensor = self._as_output(match, entry, other.slot, other.tensor)
                entries.append((entry, replace(entry, tensor=tensor, control=other.control)))
            elif partner:
                tensor = as_its_partner(partner, entry, free[partner.slot].tensor, self._store)
                if tensor.shape == entry.tensor.shape:
                    entries.append((entry, replace(entry, tensor=tensor, control=free[partner.slot].control)))
        mine, theirs = (
            [replace(both[side], alias_of=None if both[0].alias_of is None else 0) for both in entries]
            for side in (0, 1)
        )
        for own, other in self._real_outputs(match, shipped):
            mine.append(own)
            theirs.append(other)
        first = replace(self._a, entries=mine, backward=False, used_indices=[])
        calls = [replace(c, inner=coarsest([c.inner or c.dtype, self._line_up.dtype])) for c in first.calls]
        second = replace(
            self._b, calls=calls, entries=theirs, backward=False, used_indices=[], padding=first.padding
        )
        pair = Pair(first, second, self._store, tolerance=self._summary.tolerance)
        compared = {entry.slot.call_key for entry in mine if entry.role == "output"}
        compared |= {self._a.calls[entry.owner].key for entry in mine if entry.is_own_work}
        ledger = Ledger()
        ledger.open_calls(pair, only=compared)
        if lone := [call.layer for call in first.calls if call.key not in compared]:
            ledger.skip(listed(lone), Gap.NO_COUNTERPART)
        self._enter_lone_outputs(ledger)
        return pair, ledger

    def _real_outputs(self, match: Match, shipped: dict[Slot, Entry]) -> Iterator[tuple[Entry, Entry]]:
        """Each pair of outputs as the models give them with nothing attached, with gradients and without."""
        own = self._a.as_shipped().slots()
        for a, b in paired_outputs(self._a, self._b):
            both: dict[Role, tuple[Entry | None, Entry | None]] = {
                "plain_output": (own[a.slot], shipped[b.slot]),
                "inference_output": (
                    own.get(a.slot.with_role("inference_output")),
                    shipped.get(b.slot.with_role("inference_output")),
                ),
            }
            for role, (mine, theirs) in both.items():
                if mine and theirs:
                    slot = a.slot.with_role(role)
                    yield (
                        Entry(*slot, mine.tensor),
                        Entry(*slot, self._as_output(match, a, b.slot, theirs.tensor)),
                    )

    def _enter_lone_outputs(self, ledger: Ledger) -> None:
        pairs = paired_outputs(self._a, self._b)
        for side, recording in enumerate((self._a, self._b)):
            lone = [entry for entry in recording.outputs() if all(both[side] is not entry for both in pairs)]
            for entry in lone:
                what = f"side {side}'s output {entry.path}".strip()
                ledger.skip(what, self._gap_of_a_lone_output(entry), shape=list(entry.tensor.shape))

    def _gap_of_a_lone_output(self, entry: Entry) -> Gap:
        if entry.slot.is_carried:
            return Gap.OTHER_CACHE
        if entry.path.startswith(ADDED_LOSS) and not self._summary.result.header.train:
            return Gap.LONE_ADDED_LOSS
        return Gap.NOT_DUMPED if self._is_dump else Gap.LONE_OUTPUT

    def _other_dropout(self, pair: Pair) -> list[Finding]:
        """Dropout is set to zero for both models, so only its rates show whether they would drop alike."""
        mine, theirs = self._a.dropout, self._b.dropout
        if mine is None or theirs is None:
            return []
        if len(mine) == len(theirs):
            pairs = [(name, a, b) for (name, a), b in zip(mine.items(), theirs.values()) if a != b]
        else:  # the models hold their rates in other places
            pairs = [
                (name, a, next(iter(theirs.values()), 0.0))
                for name, a in mine.items()
                if a not in theirs.values()
            ]
            pairs += [
                ("", next(iter(mine.values()), 0.0), b) for b in theirs.values() if b not in mine.values()
            ]
        if not pairs or (sorted(mine.values()) == sorted(theirs.values()) and mine.keys() != theirs.keys()):
            return []
        name, a, b = pairs[0]
        call = pair.sides[0].calls.get(CallKey(name.rpartition(".")[0], 0), self._a.calls[0])
        detail = f"the dropout rate is {a:g} on side 0 and {b:g} on side 1"
        return [pair.finding(call, "setup", "code", detail=detail, confirmed=len(mine) == len(theirs))]

    def _as_output(self, match: Match, first: Entry, slot: Slot, tensor: Stored) -> Stored:
        """One of the second model's outputs in the layout of the first's."""
        holder = match.holder_of(slot)
        if holder and holder.partner == self._line_up.place(first.slot):
            return as_its_partner(holder, first, tensor, self._store)
        return in_the_shape_of(first.tensor, tensor, self._store)

    def _settle(self, pair: Pair, ledger: Ledger, match: Match) -> None:
        if pair.sides[1].recording.outputs():
            coverage.require_numbers(pair, ledger)
        elif not (self._is_dump and self._a.outputs()):
            ledger.skip("the outputs", Gap.NO_OUTPUT)
        if ledger.lines_with(Gap.UNSHARED_DRAWS):
            return  # the results differ, and nothing can tell why
        check, unsettled = ResultCheck(), results.open_lines(pair, ledger)
        if not ledger.findings and pair.tolerance:
            unsettled = hold_to_tolerance(pair, ledger, unsettled)
        if not ledger.findings:
            check.run(pair, ledger, unsettled)
            if found := rounding.of_the_outputs(pair, ledger, self._line_up.is_guided, casts_differ=False):
                ledger.add([found])
        is_settled = ledger.findings or self._summary.differs_only_in_inference
        if self._summary.result.header.backward and not is_settled:
            self._settle_gradients(pair, ledger, match, check)
        for slot in ledger.results if ledger.findings else ():
            ledger.inherit(slot)

    def _settle_gradients(self, forward: Pair, ledger: Ledger, match: Match, check: ResultCheck) -> None:
        paired = GradientPairs(self._a.as_shipped(), self._b.as_shipped(), match, self._store)
        if paired.enter_obstacles(ledger):
            return
        paired.enter_rearranged(ledger, self._line_up.dtype)
        entries = paired.as_entries()
        a, b = (
            replace(side.recording, entries=[both[n] for both in entries])
            for n, side in enumerate(forward.sides)
        )
        pair = Pair(a, b, self._store)
        unsettled = results.open_lines(pair, ledger)
        self._summary.differs |= bool(unsettled)
        check.run(pair, ledger, unsettled)
        if unsettled and (limit := output_limit(pair.coarsest_precision)) > output_limit("float32"):
            ledger.note(f"With two models, a fault under {limit:.0%} in a backward pass is not found.")
        apart = set(ledger.lines_with(Gap.BEYOND_CONTROL, Gap.NO_CONTROL, Gap.MULTIPLE))
        if wrong := [position for position, (mine, _) in enumerate(entries) if mine.slot in apart]:
            ledger.add([paired.where_they_part(wrong, self._line_up.dtype)])

    def _pairing(self, match: Match, asked: tuple[str, ...], judged: list[TensorPair]) -> list[Partners]:
        """Layers whose outputs are paired. Of several names for one tensor, each side's innermost stands."""
        named = {word.partition("=")[2] for word in asked}
        sources_by_call = [{call.key: call.source for call in each.calls} for each in (self._a, self._b)]
        found: dict[tuple[str, str], Partners] = {}
        for place, entry in match.pairs():
            mine = self._a.entries[place]
            if entry.role == mine.role == "output" and mine.layer and entry.layer:
                how = (
                    "as asked"
                    if entry.layer in named
                    else "by name"
                    if entry.layer == self._line_up.names.get(mine.layer)
                    else "by values"
                )
                sources = (own.get(each.slot.call_key) for own, each in zip(sources_by_call, (mine, entry)))
                found.setdefault((mine.layer, entry.layer), Partners(mine.layer, entry.layer, how, *sources))
        paired = {layer for layer, _ in found}
        for tensor_pair in judged:  # a fault's counterpart may be code that is no layer of its own
            if (
                tensor_pair.is_fault
                and tensor_pair.call.layer not in paired
                and tensor_pair.call.layer
                and tensor_pair.other.layer
            ):
                names = tensor_pair.call.layer, tensor_pair.other.layer
                found.setdefault(
                    names, Partners(*names, "by values", tensor_pair.call.source, tensor_pair.other.source)
                )
        return list(found.values())


def _enter(ledger: Ledger, judged: list[TensorPair]) -> None:
    """A call with no pair of its own only hands on a tensor, which was judged where it was made."""
    makers = {(tensor_pair.call.key, "forward") for tensor_pair in judged}
    for line in (line for line in ledger.calls if line not in makers):
        ledger.agree(line, 0.0, 0.0)
    for tensor_pair in judged:
        line = tensor_pair.call.key, "forward"
        if line not in ledger:
            continue
        ledger.measure(line, tensor_pair.error.rel, tensor_pair.limit.rel)
        if tensor_pair.is_drawn:
            ledger.unknown(line, Gap.UNSHARED_DRAWS)
        elif tensor_pair.is_rounding:
            ledger.agree(line, tensor_pair.limit.load(tensor_pair.error), 1.0)
        else:
            ledger.unknown(line, Gap.NOT_COMPARED)
            ledger.inherit(line)
