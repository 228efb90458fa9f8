"""`diff` of distributed runs: their shards are put together, and then judged as two processes are."""

from __future__ import annotations

from functools import partial

from divergence.diagnosis.align import by_name
from divergence.diagnosis.align.shards import obstacles, rows
from divergence.diagnosis.align.shards.calls import SharedCall, calls_of_step
from divergence.diagnosis.align.shards.group import Group
from divergence.diagnosis.align.shards.joining import Joiner
from divergence.diagnosis.align.shards.level import RoundingLevel
from divergence.diagnosis.align.shards.readings import Sketches
from divergence.diagnosis.checks.ranks.check import RankCheck, Share, with_ranks
from divergence.diagnosis.checks.ranks.unread_tensors import calls_with_gaps
from divergence.diagnosis.comparison import Comparison, Step
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.pair import Pair
from divergence.diagnosis.verdict import Summary
from divergence.numerics.formats import coarsest
from divergence.sides.base import Pass
from divergence.sides.stored import StoredSide
from divergence.sides.stored_ranks import Launch
from divergence.terms import rank_list
from divergence.trace.schema import Grid, Key
from divergence.workloads import generate, two_models
from divergence.workloads.context import Context


def are_needed(context: Context, a: Launch, b: Launch) -> bool:
    """Launches with one layout can also be compared rank by rank, which is left for what cannot be joined."""
    if a.size != b.size:
        return True
    if a.size == 1:
        return False
    firsts = [
        {rank: side.recording(*min(side.calls)) for rank, side in each.ranks.items()} for each in (a, b)
    ]
    shared = [[side[rank] for rank in a.ranks if rank in b.ranks] for side in firsts]
    layouts = [
        [[entry.tensor.shard for entry in r.role("state") if entry.tensor.shard] for r in side]
        for side in shared
    ]
    if layouts[0] != layouts[1]:
        return True
    headers = a.first.trace.header, b.first.trace.header
    return not (
        any(not launch.is_complete or launch.failed for launch in (a, b))
        or any(recording.grid is None for side in firsts for recording in side.values())
        or any(header.generations for header in headers)
        or obstacles.unreadable(firsts)
        or two_models.are_meant(context, a.first, headers[1].model, firsts[1][0])
    )


def compare(
    context: Context, summary: Summary, launches: tuple[Launch, Launch]
) -> tuple[list[tuple[int, int]], int | None]:
    """Gives the steps and parts that only one side has, and the last step that counts if not all do."""
    a, b = launches
    ends = [_first_incomplete_step(launch.ranks[rank]) for launch in launches for rank in launch.failed]
    steps = sorted({step for launch in launches for side in launch.ranks.values() for step in side.steps})
    judge = _JoinedCalls(context, summary, launches)
    texts = generate.OfTraces(summary, a.first, b.first) if judge.shares == {1} else None
    if texts is None and (a.first.trace.header.generations or b.first.trace.header.generations):
        summary.skip("the generated tokens", Gap.OWN_ROWS)
    for step in (step for step in steps if step < min(ends, default=step + 1)):
        context.progress(f"Putting the ranks together, step {step}")
        for call in calls_of_step(launches, step):
            if not texts or texts.is_alike_at((step, call.part)):
                judge.take(step, call)
    if judge.compared and summary.result.header.backward and not judge.has_gradients:
        summary.skip("the reduced gradients", Gap.NO_OPTIMIZER_STEP)
    if texts:
        texts.settle(judge.compared)
    for finding in summary.result.findings:
        finding.rank = min(finding.ranks, default=finding.rank)
    if texts and texts.have_parted:
        return [], texts.last_step
    return judge.lone, min(ends) - 1 if ends else None


def _first_incomplete_step(failed: StoredSide) -> int:
    """A step is complete once the optimizer has stepped."""
    step, part = max(failed.calls)
    return step + bool(failed.recording(step, part).role("update"))


def _is_batched_otherwise(context: Context, call: SharedCall) -> bool:
    """For sides with different numbers of shares. Each rank may validate as many rows as one process does."""
    if not all(call.sides):
        return True
    is_shared = any(len(side) > 1 for side in call.sides)
    return is_shared and not rows.make_one_batch(
        [Group(side) for side in call.sides], Sketches(context.writer)
    )


def _shares_of_the_batch(launch: Launch) -> int:
    grid = launch.first.recording(*min(launch.first.calls)).grid
    return grid.data_size if grid else launch.size


def _with_too_few_ranks(call: SharedCall, launches: tuple[Launch, Launch]) -> tuple[str, str] | None:
    """One rank may make a call alone, as when it validates. Then it stands for a single process."""
    for side, (ranks, launch) in enumerate(zip(call.sides, launches)):
        first = ranks[min(ranks)]
        if len(ranks) == 1 and (launch.size == 1 or not first.backward):
            first.grid = Grid()
        elif len(ranks) < launch.size:
            reason = f"only {rank_list(ranks)} of side {side} made it"
            return f"a call of {first.model}", reason
    return None


class _JoinedCalls:
    def __init__(self, context: Context, summary: Summary, launches: tuple[Launch, Launch]) -> None:
        self._context, self._summary, self._launches = context, summary, launches
        self.shares = {_shares_of_the_batch(launch) for launch in launches}
        self.compared: list[tuple[int, int]] = []
        self.lone: list[tuple[int, int]] = []
        self.has_gradients = False
        self._firsts = [launch.first for launch in launches]
        self._comparisons: dict[int, Comparison] = {}
        self._ranks = RankCheck()
        self._levels: dict[
            int, RoundingLevel
        ] = {}  # that of the latest step, whose gradients add up over its calls

    def _comparison(self, rank: int) -> Comparison:
        if rank not in self._comparisons:
            context = self._context
            self._comparisons[rank] = Comparison(
                self._summary, self._firsts, context.writer, context.progress, 0, True, rank, joined=True
            )
        return self._comparisons[rank]

    def take(self, step: int, call: SharedCall) -> None:
        summary = self._summary
        validates = summary.result.header.backward and not call.is_backward
        if validates and len(self.shares) > 1 and _is_batched_otherwise(self._context, call):
            made = call.sides[0] or call.sides[1]
            summary.skip("some calls without gradients", Gap.OTHER_BATCHING, calls=len(made[min(made)].calls))
        elif not all(call.sides):
            self.lone.append((step, call.part))
        elif obstacle := _with_too_few_ranks(call, self._launches) or obstacles.unreadable(call.sides):
            summary.skip(obstacle[0], Gap.UNREAD_VALIDATION if validates else Gap.UNREADABLE, why=obstacle[1])
        else:
            self._judge(step, call)
            self.compared.append((step, call.part))
            self.has_gradients |= call.has_gradients

    def _judge(self, step: int, call: SharedCall) -> None:
        writer, sketches = self._context.writer, Sketches(self._context.writer)
        names = self._comparison(0).renames(*(side[min(side)] for side in call.sides))
        sides = [{rank: by_name.renamed(r, names) for rank, r in call.sides[0].items()}, call.sides[1]]
        groups = [Group(side) for side in sides]
        level = RoundingLevel(
            coarsest(each.inner or each.dtype for group in groups for each in group.first.calls)
        )
        if call.is_backward:
            level = self._levels.get(step, level)
            self._levels = {step: level}
        joiner, shares = Joiner(sketches, level), dict[int, tuple[Share, Step]]()
        is_alike = rows.are_shared_alike(groups, sketches)
        with writer.keeping(None):
            for both in zip(*(group.shares() if is_alike else [group] for group in groups)):
                joined, rank = joiner.join(both, call.obstacle), min(both[1].recordings) if is_alike else 0
                passes = [Pass(whole, first.info) for whole, first in zip(joined.recordings, self._firsts)]
                pair = Pair(passes[0].recording, passes[1].recording, writer, step, part=call.part)
                judged = Step(
                    step,
                    call.part,
                    passes,
                    Ledger(partial(with_ranks, joined, pair)),
                    calls_with_gaps(joined),
                )
                self._comparison(rank).judge_layers(judged)
                shares[rank] = Share(joined, pair, judged.ledger), judged
        self._ranks.run([share for share, _ in shares.values()], call, level)
        for rank, (_, judged) in shares.items():
            self._context.keep_evidence(self._comparison(rank).judge_results(judged), Key(0, rank, step=step))
        self._summary.differs |= joiner.is_estimate
        writer.clear_scratch()
