"""Reads the verdict, the coverage and the unchecked list from the ledgers of a comparison's steps."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis import curves, table
from divergence.diagnosis.checks import configuration
from divergence.diagnosis.findings import fold, in_order
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.ledger import Doubt, Ledger
from divergence.diagnosis.pair import Pair
from divergence.numerics.formats import coarsest
from divergence.spec import Tolerance
from divergence.trace import traits
from divergence.trace.result import Curves, Effect, Finding, Place, Result
from divergence.trace.schema import Header, Unchecked

# These are listed, and leave agreement possible. Any other gap blocks it.
HARMLESS = frozenset(
    {
        # A layer was not judged by itself, and the results that it leads to were.
        Gap.ONE_SIDED_CALL, Gap.OTHER_PATH, Gap.CHAOTIC_FORWARD, Gap.AFTER_NAN, Gap.INDEX_FLIPPED,
        Gap.OPERANDS_DIFFER, Gap.SLIGHT_JUMP, Gap.ONE_PIECE_SLIGHTLY, Gap.FUSED, Gap.NO_COUNTERPART,
        Gap.NOT_BY_ROW, Gap.NOT_SELECTED, Gap.BELOW_DEPTH, Gap.LIGHT_STEP, Gap.SHARDED, Gap.NO_FLOAT64_CHECK,
        Gap.ONLY_THE_CONTROL, Gap.NOT_COMPILED_ALONE, Gap.SEARCH_ENDED, Gap.UNREAD_BUT_COVERED,
        Gap.ONLY_BY_GRADIENTS, Gap.CALLS_OF_SOME_RANKS, Gap.OTHER_FORM, Gap.UNPAIRED_DUMP,
        Gap.LOGITS_SLIGHTLY, Gap.ONE_SIDED_DETAIL, Gap.FORMAT_1, Gap.NAN_LOSS,
        # Rounding was seen to part them that far.
        Gap.ROUNDING_AS_LARGE, Gap.DRIFTED, Gap.FLIPPED_WHOLE_NUMBERS, Gap.MAY_BE_COMPUTED,
        # The sides have no such thing in common.
        Gap.PADDING, Gap.OTHER_CACHE, Gap.LONE_ADDED_LOSS, Gap.OTHER_WEIGHTS, Gap.ONLY_BY_NORM,
        Gap.OF_THE_WHOLE_BATCH, Gap.EMPTY_LATER,
        Gap.OTHER_BATCHING, Gap.NOT_JOINED, Gap.OTHER_BATCH_SIZE, Gap.UNREAD_VALIDATION,
        Gap.OWN_ROWS, Gap.AFTER_THE_PARTING, Gap.BEYOND_ONE_TRACE,
        # The command did not ask for it.
        Gap.OPTION_OFF, Gap.MORE_TOKENS_ASKED_FOR, Gap.PREPROCESSING, Gap.LATER_CALLS,
        Gap.NO_FRESH_PROCESS, Gap.NO_PADDING, Gap.NEEDS_PADDING,
    }
)  # fmt: skip
# A finding may be what brings these about, so they block agreement only where there is none.
HARMLESS_AFTER_A_FINDING = frozenset(
    {Gap.JUMP, Gap.ONE_PIECE, Gap.OTHER_PROMPTS, Gap.UNREAD, Gap.BEHIND_UNREAD}
)


class Summary:
    """All that a comparison has entered so far."""

    def __init__(
        self, header: Header, allow: tuple[str, ...] = (), tolerance: Tolerance | None = None
    ) -> None:
        self.result = Result(header, tolerance=str(tolerance) if tolerance else None)
        self.tolerance, self.allow = tolerance, allow
        self.curves = Curves()
        self.unsettled: tuple[int, int] | None = None  # the first step and part with an unknown layer
        self.light: set[tuple[int, int]] = set()  # the steps and parts that had no float64 check
        self.differs = False  # in any bit
        self.gaps: set[Gap] = set()
        self.dtype: str | None = None  # the coarsest that any call computed in, TF32 included
        self.can_jump = False  # a model picks indices or has thresholds
        self.has_a_kink = False  # or its gradients can jump, as behind a ReLU
        self._compared = self._calls = self._calls_in_step = 0
        self._script_line: str | None = None  # that of the first call
        self._shown: tuple[bool, bool] | None = None

    @property
    def findings(self) -> list[Finding]:
        return list(self.result.findings)

    @property
    def is_blocked(self) -> bool:
        return any(item.essential for item in self.result.unchecked)

    @property
    def differs_only_in_inference(self) -> bool:
        """Then the layers have yet to be compared without gradients."""
        return Gap.INFERENCE in self.gaps and all(found.reason == "tf32" for found in self.result.findings)

    def note(self, *notes: str) -> None:
        self.result.notes += [note for note in dict.fromkeys(notes) if note not in self.result.notes]

    def carry(self, *items: Unchecked) -> None:
        """What a side says that it could not record."""
        for item in items:
            if item not in self.result.unchecked:
                self.result.unchecked.append(item)

    def skip(self, what: str, gap: Gap, calls: int = 0, **words: object) -> None:
        """What has no ledger. That many layer `calls` count against the coverage."""
        self._calls += calls
        self._list([Doubt(what, gap, gap.value.format(**words))])

    def enter(self, ledger: Ledger, rank: int = 0, pair: Pair | None = None) -> list[Finding]:
        """Take in a ledger's findings, doubts and notes. Gives the findings that are new."""
        seen = {
            (f.model, f.layer, f.call, f.phase, f.reason)
            for f in self.result.findings
            if f.rank == rank or (rank in f.ranks and f.cause == "weights")
        }
        named = (
            replace(f, rank=rank, layer=pair.named(f.layer) if pair else f.layer) for f in ledger.findings
        )
        new = [f for f in named if (f.model, f.layer, f.call, f.phase, f.reason) not in seen]
        self.result.findings += new
        self._list(ledger.doubts(has_findings=bool(self.result.findings)))
        self.note(*ledger.notes)
        return new

    def add(self, pair: Pair, ledger: Ledger, rank: int = 0) -> list[Finding]:
        """As `enter`, for a step that was recorded by layer."""
        result, first = self.result, pair.first_difference
        self._script_line = self._script_line or pair.sides[1].recording.script_line
        was_blocked, new = self.is_blocked, self.enter(ledger, rank, pair)
        if first is not None and result.first_bits is None:
            owner = pair.sides[1].recording.calls[first.owner].layer if first.is_own_work else first.layer
            result.first_bits = Place(pair.step, first.phase, pair.named(owner))
        differs = first is not None or bool(pair.structure.extra) or pair.results_differ
        self.differs |= differs or len({side.recording.unwatched for side in pair.sides}) > 1
        is_news = bool(new) or (self.is_blocked and not was_blocked and not result.findings)
        if self._shown is None or (is_news, differs) > self._shown or (new and new == result.findings):
            self._shown = is_news, differs
            result.rows, result.outputs = table.rows(pair, ledger, new), table.outputs(pair)
            result.shown_step = pair.step
            if differs and not self.tolerance:
                self.note(*table.blind_spots(pair, ledger, any(side.backend for side in result.header.sides)))
        self._count_calls(pair, ledger)
        noises = (
            traits.noise_dtype(info, side.recording.calls)
            for info, side in zip(result.header.sides, pair.sides)
        )
        self.dtype = coarsest([self.dtype, pair.coarsest_precision, *noises])
        self.can_jump |= pair.can_jump
        self.has_a_kink |= pair.can_jump or traits.has_a_kink(*pair.shared)
        if not rank and (
            pair.step not in self.curves.steps or (pair.part and pair.sides[1].recording.ends_in_loss)
        ):
            curves.extend(self.curves, pair)
        for side in pair.sides:
            self.carry(*side.recording.unchecked)
            self.note(*side.recording.notes)
        if pair.padding and pair.padding.spans and first:
            self.skip("the padded positions", Gap.PADDING)
        if absorbed := [key.layer for key in pair.structure.absorbed]:
            self.skip(listed(absorbed), Gap.FUSED)
        return new

    def show(self, step: int, outputs: list[Effect]) -> None:
        """The first trouble is at a step that has only summaries, so no table of layers belongs to it."""
        self.result.rows, self.result.outputs, self.result.shown_step = [], outputs, step

    def _count_calls(self, pair: Pair, ledger: Ledger) -> None:
        result, (compared, calls) = self.result, ledger.coverage()
        self._compared, self._calls = self._compared + compared, self._calls + calls
        self._calls_in_step = calls + (self._calls_in_step if pair.part else 0)
        result.calls = max(result.calls, self._calls_in_step)
        result.estimated |= pair.has_estimated_outputs
        if self.unsettled is None and compared < len(ledger.selected):
            self.unsettled = pair.step, pair.part
        made = pair.sides[0].recording.calls
        if not any(call.checked for call in made) and not traits.is_one_piece(made[0]):
            self.light.add((pair.step, pair.part))

    def _list(self, doubts: list[Doubt]) -> None:
        """One item for each reason, at the first step that has it."""
        groups: dict[tuple[Gap, str], list[Doubt]] = {}
        for doubt in doubts:
            groups.setdefault((doubt.gap, doubt.reason), []).append(doubt)
        for (gap, reason), group in groups.items():
            self.gaps.add(gap)
            is_harmless = gap in HARMLESS or (gap in HARMLESS_AFTER_A_FINDING and bool(self.result.findings))
            if not any(
                item.reason.startswith(reason) and item.essential != is_harmless
                for item in self.result.unchecked
            ):
                figures = f" (the first is {group[0].figures})" if group[0].figures else ""
                self.carry(
                    Unchecked(listed([doubt.what for doubt in group]), reason + figures, not is_harmless)
                )

    def finish(self) -> Result:
        result, header = self.result, self.result.header
        if result.findings or self.is_blocked:
            result.changed_settings = configuration.changes(header.sides)
        later = configuration.after_the_model(header.sides, self._script_line)
        result.findings = fold([*in_order(result.findings), *later])
        for finding in result.findings:
            finding.allowed = finding.cause in self.allow
        result.coverage = self._compared / self._calls if self._calls else 0.0
        has_losses = any(loss is not None for loss in self.curves.losses[0])
        result.curves = (
            self.curves if header.training or (len(self.curves.steps) > 1 and has_losses) else None
        )
        if header.layers:
            self.skip(f"everything outside --layers {' '.join(header.layers)}", Gap.NOT_SELECTED)
        if header.depth is not None:
            self.skip(f"layers below --depth {header.depth}", Gap.BELOW_DEPTH)
        if not self._compared:
            self.skip("every layer", Gap.NO_LAYER)
        if result.findings:
            result.verdict = "diverged"
        elif not self.is_blocked:
            result.verdict = "rounding" if self.differs else "identical"
        return result
