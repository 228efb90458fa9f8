"""Two generations, by their logits and by what they return."""

from dataclasses import replace

import numpy as np
import pytest

from divergence.diagnosis.checks.tokens import TokenCheck
from divergence.diagnosis.verdict import Summary
from divergence.numerics import sketch
from divergence.numerics.formats import Array
from divergence.trace.generation import Choice, Generation
from divergence.trace.schema import Call, Header, SideInfo
from tests.support.handmade import blocked_by, moved, normal

LOGITS = [normal(500, seed=step) for step in range(6)]


def generation(logits):
    def choice(scores):
        array, best = Array.rounded(scores, "float32"), np.argsort(-scores)[:8].tolist()
        return Choice(
            best[0], tuple(best), tuple(scores[best].tolist()), sketch.sketch(array), sketch.checksum(array)
        )

    return Generation([[choice(scores) for scores in logits]])


def judged(a, b, dtype="float32"):
    """The layers of the first two steps count as judged."""
    summary = Summary(Header("diff", sides=[SideInfo("cpu", dtype=dtype)] * 2))
    TokenCheck(summary, a, b, forced=True).settle([0, 1], Call("head", 0, "Linear"))
    return summary.result


@pytest.mark.parametrize(("gap", "blocks"), [(4e-4, False), (3e-3, True)])
def test_logits_may_not_jump_past_those_of_the_steps_that_were_judged(gap, blocks):
    other = [moved(scores, gap if step == 4 else 2e-4) for step, scores in enumerate(LOGITS)]
    assert ("the logits of token 4" in blocked_by(judged(generation(LOGITS), generation(other)))) == blocks


@pytest.mark.parametrize(("swing", "is_tie"), [(0.01, True), (0.3, False)])
def test_a_flip_is_a_tie_only_if_the_candidates_move_as_they_usually_do(swing, is_tie):
    many = [normal(500, seed=step) for step in range(60)]
    mine, theirs = (
        [scores.copy() for scores in many],
        [moved(scores, 0.005, step) for step, scores in enumerate(many)],
    )
    mine[4][:2], theirs[4][:2] = (4 + swing / 2, 4), (4, 4 + swing / 2)
    result = judged(generation(mine), generation(theirs), "bfloat16")
    assert ([finding.reason for finding in result.findings], bool(blocked_by(result))) == (
        ["token_tie"] * is_tie,
        not is_tie,
    )


def test_what_a_search_returns_is_a_result():
    a = Generation(returned="1", search={"length_penalty": "1"})
    assert "returned other tokens" in blocked_by(judged(a, replace(a, returned="2")))
    other_option = replace(a, search={"length_penalty": "2"})
    assert judged(a, other_option).findings == []
    assert "length_penalty is 1" in judged(a, replace(other_option, returned="2")).findings[0].detail
