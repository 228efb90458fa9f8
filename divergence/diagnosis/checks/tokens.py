"""Judges two generations by their logits, says which steps need their layers judged, and where they part.

A step whose layers were all judged vouches for its error in the logits. Any step that is not much
further apart than one of those needs no closer look.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import Summary
from divergence.numerics import sketch, thresholds
from divergence.numerics.formats import FORMATS, coarsest
from divergence.numerics.limits import Limit, inherited_limit, output_limit
from divergence.numerics.measure import IDENTICAL, Difference
from divergence.trace.generation import Choice, Generation, Parting
from divergence.trace.result import Finding
from divergence.trace.schema import Call

MOST_JUDGED = 8
# What an option means where it is unset. One version of a library writes these down, and another does not.
_NEUTRAL = {
    "repetition_penalty": "1", "encoder_repetition_penalty": "1", "no_repeat_ngram_size": "0",
    "encoder_no_repeat_ngram_size": "0", "min_length": "0", "num_beams": "1", "length_penalty": "1",
    "early_stopping": "False", "num_beam_groups": "1", "diversity_penalty": "0", "num_return_sequences": "1",
    "do_sample": "False", "temperature": "1", "top_k": "50", "top_p": "1", "typical_p": "1",
}  # fmt: skip


def _difference(a: Choice, b: Choice) -> Difference:
    if a.checksum == b.checksum:
        return IDENTICAL
    return sketch.estimate(sketch.unpack("float32", a.sketch), sketch.unpack("float32", b.sketch))


def option_changes(a: dict[str, str], b: dict[str, str]) -> list[str]:
    return [
        f"{name} is {a.get(name, 'unset')} on side 0 and {b.get(name, 'unset')} on side 1"
        for name in sorted((a.keys() | b.keys()) - {"use_cache"})
        if a.get(name, _NEUTRAL.get(name)) != b.get(name, _NEUTRAL.get(name))
    ]


def _margin(choice: Choice, own: int, other: int) -> float | None:
    high, low = choice.score(own), choice.score(other)
    return None if high is None or low is None else high - low


class TokenCheck:
    """Unless side 1 was `forced` to take side 0's tokens, a row ends where it parts."""

    def __init__(self, summary: Summary, a: Generation, b: Generation, forced: bool, number: int = 0) -> None:
        self._summary, self._sides, self._number = summary, (a, b), number
        rows = [list(zip(mine, theirs)) for mine, theirs in zip(a.rows, b.rows)]
        self.partings = [
            next((n for n, (x, y) in enumerate(row) if x.token != y.token), None) for row in rows
        ]
        self._rows = [row if forced or at is None else row[: at + 1] for row, at in zip(rows, self.partings)]
        self.first_parting = min((at for at in self.partings if at is not None), default=None)
        self.errors = [
            max(_difference(*row[step]).gap for row in self._rows if step < len(row))
            for step in range(max(map(len, self._rows), default=0))
        ]
        self.vouched = Limit.nominal(self._dtype).rel / 4

    @property
    def _dtype(self) -> str:
        """It is TF32 only once a call that uses that has been judged."""
        return (
            coarsest([self._summary.dtype, *(s.dtype for s in self._summary.result.header.sides)])
            or "float32"
        )

    def steps_that_matter(self, with_last: bool) -> list[int]:
        """The prompt, the first step on a cache, each jump in the error, and where the rows part."""
        steps, largest = [0, 1], max(self.vouched, *self.errors[:2])
        for step, error in enumerate(self.errors):
            if error > thresholds.LOGITS_JUMP * largest:
                steps, largest = [*steps, step], error
        flips = sorted(at for at in self.partings if at is not None)
        steps += sorted(filter(self._swings, flips), key=self._swing, reverse=True)
        steps += [len(self.errors) - 1, *flips] * with_last
        return sorted([step for step in dict.fromkeys(steps) if step < len(self.errors)][:MOST_JUDGED])

    @cached_property
    def _usual_shift(self) -> float:
        """How much the lead of side 0's best token over its second differs between the sides, on average."""
        pairs = ((a, b) for row in self._rows for a, b in row if len(a.best) > 1)
        leads = ((_margin(a, *a.best[:2]), _margin(b, *a.best[:2])) for a, b in pairs)
        shifts = [abs(x - y) for x, y in leads if x is not None and y is not None and math.isfinite(x - y)]
        return fmean(shifts or [0.0])

    def _swing(self, step: int) -> float:
        """How far the candidates of the rows that part at a step move against each other, in usual shifts."""
        unit, swings = FORMATS[self._dtype].unit, [0.0]
        for row in (row for row, at in enumerate(self.partings) if at == step and not self._is_sampled(row)):
            a, b = self._rows[row][step]
            mine, theirs = _margin(a, a.token, b.token), _margin(b, b.token, a.token)
            scale = max(self._usual_shift, unit * abs(a.scores[0])) or 1.0
            swings.append(math.inf if mine is None or theirs is None else (mine + theirs) / scale)
        return max(swings)

    def _swings(self, step: int) -> bool:
        return not self._swing(step) <= thresholds.TOKEN_SWING

    def settle(self, judged: Collection[int], head: Call, vouched: float = 0.0) -> None:
        """The layers of the `judged` steps are in the summary by now. `head` makes the logits."""
        summary, ledger = self._summary, Ledger()
        differs = any(a.checksum != b.checksum for row in self._rows for a, b in row)
        summary.differs |= differs
        self._check_options(ledger, differs)
        findings = summary.findings + ledger.findings
        faults = [f.step for f in findings if f.cause not in ("tie", "amplified")]
        accepted = [f.cause in ("tie", "amplified", *summary.allow) for f in findings]
        # No layer check covers what is done to the logits afterwards, so a gross error vouches for nothing.
        errors = [self.errors[step] for step in judged if step < len(self.errors)]
        limit = output_limit(self._dtype)
        self.vouched = max(self.vouched, vouched, *(e for e in errors if e <= limit or any(accepted)))
        if all(accepted):
            self._check_logits(ledger, judged)
        summary.enter(ledger)

        def is_clear(at: int) -> bool:
            return not (summary.is_blocked or any(step <= self.place(at)[0] for step in faults))

        partings, ledger = self.rows(is_clear), Ledger()
        summary.result.generation += partings
        ledger.add(self._findings(partings, head, judged, has_faults=bool(faults)))
        summary.enter(ledger)

    def _check_logits(self, ledger: Ledger, judged: Collection[int]) -> None:
        limit = inherited_limit(self.vouched, thresholds.LOGITS_JUMP)
        doubted = [step for step, error in enumerate(self.errors) if not error <= limit]
        gross = [step for step in doubted if not self.errors[step] <= output_limit(self._dtype)]
        gross += [at for at in self.partings if at is not None and at not in judged and self._swings(at)]
        if doubted or gross:
            step = min(gross or doubted)
            ledger.skip(
                f"the logits of token {step}",
                Gap.LOGITS if gross else Gap.LOGITS_SLIGHTLY,
                error=self.errors[step],
            )
            self._summary.unsettled = self.place(step)
            if step not in judged:
                self._summary.light.add(self.place(step))

    def _check_options(self, ledger: Ledger, differs: bool) -> None:
        a, b = self._sides
        for name in dict.fromkeys(a.left_out + b.left_out):
            ledger.skip(f"the generation option {name}", Gap.OPTION_OFF)
        stops = [
            min(len(mine), len(theirs))
            for mine, theirs, at in zip(a.rows, b.rows, self.partings)
            if at is None and len(mine) != len(theirs)
        ]
        other_tokens = bool(a.returned and b.returned) and a.returned != b.returned
        changes = option_changes(a.options, b.options) if differs or stops or other_tokens else []
        changes += option_changes(a.search, b.search) if other_tokens else []
        if changes:
            found = Finding("", 0, "setup", "generation_options", self.place(0)[0], confirmed=True)
            ledger.add([replace(found, detail="; ".join(changes[:3]))])
        elif stops:  # two traces of `record` may simply have been given other counts
            ledger.skip(
                f"the tokens from {min(stops)} on", Gap.MORE_TOKENS if a.calls else Gap.MORE_TOKENS_ASKED_FOR
            )
        elif other_tokens and self.first_parting is None and not self._summary.findings:
            ledger.skip(f"generation {self._number}", Gap.OTHER_TOKENS)

    def rows(self, is_clear: Callable[[int], bool] = lambda _: False) -> list[Parting]:
        """`is_clear` says whether there is nothing but rounding up to a step."""
        return [
            self._parting(row, at, at is not None and is_clear(at)) for row, at in enumerate(self.partings)
        ]

    def place(self, step: int) -> tuple[int, int]:
        """A step's place in the traces. A script's later steps count on from its last recorded one."""
        calls = self._sides[0].calls
        if step < len(calls) or not calls:
            return calls[step] if calls else (step, 0)
        return calls[-1][0] + step - len(calls) + 1, 0

    def _parting(self, row: int, at: int | None, is_clear: bool) -> Parting:
        choices = self._rows[row]
        if at is None:
            error = max((_difference(a, b).gap for a, b in choices), default=0.0)
            return Parting(row, len(choices), self._number, error=error)
        a, b = choices[at]
        first, second = (side.words.get(str(choice.token)) for side, choice in zip(self._sides, (a, b)))
        return Parting(
            row,
            len(choices),
            self._number,
            at,
            (a.token, b.token),
            None if first is None or second is None else (first, second),
            (_margin(a, a.token, b.token), _margin(b, b.token, a.token)),
            _difference(a, b).gap,
            is_tie=is_clear and not self._is_sampled(row),
        )

    def _is_sampled(self, row: int) -> bool:
        return any(c.score(c.token) != c.scores[0] for both in self._rows[row] for c in both)

    def _findings(
        self, partings: list[Parting], head: Call, judged: Collection[int], has_faults: bool
    ) -> list[Finding]:
        """One finding for the first tie, and one for the first row that parts by sampling."""
        parted, found = sorted((p for p in partings if p.tokens), key=lambda p: p.first_difference or 0), []
        if tie := next((parting for parting in parted if parting.is_tie), None):
            detail = f"nothing is broken: two tokens score within rounding of each other{self._how_often()}"
            found.append(replace(self._finding(tie, head, detail), confirmed=tie.first_difference in judged))
        if not has_faults and (sampled := next((p for p in parted if self._is_sampled(p.row)), None)):
            detail = "the script samples its tokens, and the sides drew other ones"
            found.append(replace(self._finding(sampled, head, detail), reason="sampling"))
        return found

    def _finding(self, parting: Parting, head: Call, detail: str) -> Finding:
        at = parting.first_difference or 0
        (step, part), difference = self.place(at), _difference(*self._rows[parting.row][at])
        finding = Finding(head.layer, head.call, "forward", "token_tie", step, part=part, confirmed=True)
        finding.type, finding.order = head.type, math.inf
        return replace(finding, tensor="the logits", detail=detail, difference=difference)

    def _how_often(self) -> str:
        """A token flips when the lead of the best is less than its shift, and the shift goes the wrong way.

        Leads fall off about exponentially from zero, so their density there is one over their mean.
        """
        leads = [a.scores[0] - a.scores[1] for row in self._rows for a, _ in row if len(a.scores) > 1]
        leads = [lead for lead in leads if math.isfinite(lead)]
        rate = self._usual_shift / 2 / (fmean(leads or [0.0]) or math.inf)
        if not rate:
            return ""
        return f"; expect that for about one token in {max(2, int(float(f'{1 / rate:.1g}'))):,}"
