"""In two forms, tensors of one name need not be meant as one, so a difference between them proves nothing.

Where names lead to a doubt, the aligner of two models decides by the values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from divergence.diagnosis.align.by_value import LineUp
from divergence.diagnosis.checks import configuration
from divergence.diagnosis.checks.other_form import findings
from divergence.diagnosis.checks.two_models.search import searched
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPair, TensorPairCheck
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest
from divergence.numerics.limits import output_limit
from divergence.sides.base import Judged, Pass
from divergence.terms import LAYER_PHASES, CallKey
from divergence.trace.schema import Entry


class OtherFormCheck:
    """Follows one comparison from step to step."""

    def __init__(self, sides: Sequence[Judged], lead: int, progress: Callable[[str], None]) -> None:
        self._sides, self._lead, self._progress = sides, lead, progress
        self.versions = configuration.other_versions([side.info for side in sides])
        self._paired: set[tuple[str, str]] = set()  # the models whose tensors have been paired by value

    def has_two_forms(self, pair: Pair) -> bool:
        return bool(self.versions) or _has_calls_in_another_order(pair)

    def run(self, pair: Pair, passes: list[Pass], by_name: Ledger, has_same_values: bool) -> Ledger | None:
        """A ledger in place of the one by name. None if that one stands.

        `has_same_values` is false after a fault, and once the weights have parted.
        """
        if not _needs_a_second_look(pair, by_name):
            return None
        is_certain = self.has_two_forms(pair)
        if not (is_certain or _has_other_calls_to_no_effect(pair)):
            return None
        leader, follower = passes[self._lead], passes[1 - self._lead]
        is_guided, tensor_pairs = follower.runner is not None and leader.can_lead, []
        is_due = is_guided or pair.called not in self._paired or not findings.outputs_agree(pair)
        if is_due and has_same_values and not any(found.cause == "inputs" for found in by_name.findings):
            tensor_pairs = self._judged_pairs(pair, leader, follower)
        if not is_certain and any(tensor_pair.is_fault for tensor_pair in tensor_pairs):
            return None
        ledger = _ledger_of(pair, by_name, tensor_pairs, self._lead, is_guided)
        if tensor_pairs and not self._paired:
            ledger.note(_note(pair, by_name, self.versions))
        self._paired.add(pair.called)
        return ledger

    def _judged_pairs(self, pair: Pair, leader: Pass, follower: Pass) -> list[TensorPair]:
        self._progress("Pairing the tensors by their values")
        noisiest = coarsest([leader.noise_dtype, follower.noise_dtype])
        self._sides[self._lead].add_control(pair.step, leader.as_noisy_as(noisiest), everywhere=True)
        line_up = LineUp([leader, follower], pair.store, pair.step)
        check = TensorPairCheck(line_up, [leader, follower], pair.store)
        return check.judge(searched(line_up, check, line_up.run({}), self._progress))


def _has_calls_in_another_order(pair: Pair) -> bool:
    """Whether the first layer whose output is far apart gives that very output in another of its calls."""
    limit = output_limit(pair.coarsest_precision)

    def is_alike(a: Entry, b: Entry) -> bool:
        difference = pair.between(a.tensor, b.tensor)
        return difference is None or difference.gap <= limit

    repeated = {call.layer for call in pair.shared if call.call}
    outputs = (both for both in pair.matched("output") if both[1].layer in repeated)
    if (apart := next((b for a, b in outputs if not is_alike(a, b)), None)) is None:
        return False
    theirs = (
        pair.sides[0].entries.get(apart.slot._replace(call=call.call))
        for call in pair.shared
        if call.layer == apart.layer
    )
    return any(is_alike(other, apart) for other in theirs if other)


def _has_other_calls_to_no_effect(pair: Pair) -> bool:
    """In 16 bits, a real layer's effect can be as small as rounding, so the results must be much closer."""
    if not (pair.structure.extra or pair.structure.reordered):
        return False
    made = (entry for side in pair.sides for entry in side.recording.results() if entry.phase in LAYER_PHASES)
    results = (pair.difference(entry.slot) for entry in made)
    return all(difference and difference.gap <= output_limit("float32") for difference in results)


def _needs_a_second_look(pair: Pair, by_name: Ledger) -> bool:
    has_doubts = any(by_name.status(line) == "unknown" for line in by_name.calls if _is_shared(pair, line[0]))
    return has_doubts or not all(findings.stands_in_any_form(pair, found) for found in by_name.findings)


def _is_shared(pair: Pair, key: CallKey) -> bool:
    return all(key in side.calls for side in pair.sides)


def _ledger_of(
    pair: Pair, by_name: Ledger, tensor_pairs: list[TensorPair], lead: int, is_guided: bool
) -> Ledger:
    """What names showed to agree still does."""
    ledger = Ledger()
    ledger.open_calls(pair)
    ledger.note(*by_name.notes)
    sound = {tensor_pair.call.key: tensor_pair for tensor_pair in tensor_pairs if tensor_pair.is_rounding}
    faults = {tensor_pair.call.key for tensor_pair in tensor_pairs if not tensor_pair.is_rounding}
    for line in (line for line in ledger.calls if line in by_name):
        if by_name.status(line) == "agreed":
            error, limit = by_name.figures(line)
            ledger.agree(line, 0.0, 0.0)
            ledger.measure(line, error or 0.0, limit)
        elif line[1] == "forward" and line[0] not in faults and (tensor_pair := sound.get(line[0])):
            ledger.agree(line, tensor_pair.limit.load(tensor_pair.error), 1.0)
            ledger.measure(line, tensor_pair.error.rel, tensor_pair.limit.rel)
        else:
            ledger.unknown(line, Gap.OTHER_FORM)
            ledger.inherit(line)
    ledger.add(findings.reviewed(pair, by_name, tensor_pairs, lead, is_guided))
    return ledger


def _note(pair: Pair, by_name: Ledger, versions: list[str]) -> str:
    """Where the forms differ."""
    layers = [call.layer for _, call in pair.structure.extra]
    layers += [found.layer for found in by_name.findings if not findings.stands_in_any_form(pair, found)]
    where = f" in {listed([pair.named(layer) for layer in layers])}" if layers else ""
    why = f" ({'; '.join(versions)})" if versions else ""
    return f"The sides have other forms{where}{why}, so their tensors were paired by their values."
