"""The ledger only grows, and the verdict is read from it alone."""

import itertools
import math
import re

import pytest

from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.ledger import Ledger
from divergence.diagnosis.verdict import HARMLESS, Summary
from divergence.terms import CallKey
from divergence.trace.result import Finding
from divergence.trace.schema import Header, SideInfo
from tests.support.handmade import Y, moved, pair, recording

LINE = CallKey("a", 0), "forward"


def opened():
    both, ledger = pair(recording(), recording({"a": moved(Y, 1e-6)})), Ledger()
    ledger.open_calls(both)
    return both, ledger


def verdict(both, ledger, allow=()):
    summary = Summary(Header("diff", sides=[SideInfo("cpu")] * 2), allow)
    summary.add(both, ledger)
    return summary.finish()


def test_equal_bits_settle_a_line_and_any_other_starts_unknown():
    both, ledger = opened()
    assert (ledger.status((CallKey("", 0), "forward")), ledger.status(LINE)) == ("agreed", "unknown")
    result = verdict(both, ledger)
    assert (result.verdict, result.coverage, result.unchecked[0].reason) == (
        "inconclusive",
        0.5,
        "nothing compared it",
    )


@pytest.mark.parametrize(("error", "limit"), [(2.0, 1.0), (math.nan, 1.0), (1.0, math.nan), (1.0, math.inf)])
def test_agreement_needs_an_error_within_a_finite_limit(error, limit):
    ledger = opened()[1]
    with pytest.raises(AssertionError, match="no agreement"):
        ledger.agree(LINE, error, limit)
    assert ledger.status(LINE) == "unknown"


ENTRIES = {
    "agreed": lambda ledger: ledger.agree(LINE, 0.5, 1.0),
    "unknown": lambda ledger: ledger.unknown(LINE, Gap.JUMP),
    "diverged": lambda ledger: ledger.add([Finding("a", 0, "forward", "kernel")]),
}


@pytest.mark.parametrize(
    "order", [o for n in (1, 2, 3) for o in itertools.permutations(ENTRIES, n)], ids="-".join
)
def test_the_worst_entry_stands_in_any_order(order):
    ledger = opened()[1]
    for name in order:
        ENTRIES[name](ledger)
    assert ledger.status(LINE) == max(order, key=list(ENTRIES).index)


def test_a_caller_cannot_take_a_finding_away():
    ledger = opened()[1]
    ENTRIES["diverged"](ledger)
    ledger.findings.clear()
    with pytest.raises(AttributeError):
        ledger.findings = []
    assert len(ledger.findings) == 1


def test_a_line_that_inherits_from_no_finding_is_still_open():
    both, ledger = opened()
    ledger.inherit(LINE)
    assert verdict(both, ledger).verdict == "inconclusive"
    ledger.add([Finding("", 0, "setup", "inputs")])
    assert verdict(both, ledger, allow=("inputs",)).exit_status == 0


def test_what_follows_a_fault_of_the_ranks_is_its_effect():
    ledger = opened()[1]
    early, fault, late = (Finding(name, 0, "forward", "kernel", order=n) for n, name in enumerate("xyz"))
    ledger.add([early, late])
    ledger.inherit_from(fault)
    ledger.add([fault])
    assert ledger.findings == [early, fault]


@pytest.mark.parametrize("gap", Gap, ids=lambda gap: gap.name)
def test_a_gap_blocks_agreement_unless_it_is_known_to_be_harmless(gap):
    both, ledger = opened()
    ENTRIES["agreed"](ledger)
    ledger.skip("it", gap, **dict.fromkeys(re.findall(r"{(\w+)", gap.value), 0.5))
    result = verdict(both, ledger)
    assert (result.exit_status, len(result.unchecked)) == (0 if gap in HARMLESS else 2, 1)
