"""Each check of the layers, made to agree with whatever it is shown."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from divergence.diagnosis import comparison
from divergence.diagnosis.checks import optimizer, setup
from divergence.diagnosis.checks.growth import GrowthCheck
from divergence.diagnosis.checks.ranks.check import RankCheck
from divergence.diagnosis.checks.replay import ReplayCheck
from divergence.diagnosis.checks.scripts import ScriptCheck
from divergence.diagnosis.checks.setup_findings import SetUp
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPairCheck
from divergence.numerics.measure import IDENTICAL


def _agree_to_all(ledger):
    for line in ledger.calls:
        ledger.agree(line, 0.0, 0.0)


_judge_pairs = TensorPairCheck.judge


def _all_pairs_are_rounding(check, match):
    return [
        replace(cut, error=IDENTICAL, is_rounding=True, is_drawn=False) for cut in _judge_pairs(check, match)
    ]


CHECKS = {
    "replay": (ReplayCheck, "run", lambda check, excused: _agree_to_all(check._ledger)),
    "growth": (GrowthCheck, "run", lambda check, pair, ledger, *_: _agree_to_all(ledger)),
    "set-up": (setup, "check", lambda *_: SetUp()),
    "totals": (comparison, "wrong_totals", lambda *_: []),
    "optimizer": (optimizer, "updates", lambda pair: []),
    "script": (ScriptCheck, "run", lambda *_, **__: []),
    "pairs": (TensorPairCheck, "judge", _all_pairs_are_rounding),
    "ranks": (RankCheck, "_faults", lambda *_: []),
}


@contextmanager
def silenced(name):
    with pytest.MonkeyPatch.context() as patch:
        if name:
            patch.setattr(*CHECKS[name])
        yield
