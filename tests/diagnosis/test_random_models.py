"""Whatever the model, a gross fault never gives exit status 0, and no fault always does."""

import os

import pytest

from tests.support import random_models
from tests.support.ways import WAYS, compared

SEEDS = range(int(os.environ.get("DIVERGENCE_TEST_SEEDS", "24")))
GROSS = 0.25


def results(seed, broken, folder):
    model, batch, train = random_models.build(seed, broken)
    return {way: compared(way, folder, (model, batch), train=train) for way in WAYS}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gross_fault_is_never_agreement(seed, tmp_path):
    while random_models.plain_gap(seed) < GROSS:  # as when a norm undoes it
        seed += 100_000
    assert [way for way, result in results(seed, True, tmp_path).items() if result.exit_status == 0] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_is_always_agreement(seed, tmp_path):
    found = results(seed, False, tmp_path).items()
    assert {way: (result.findings, result.unchecked) for way, result in found if result.exit_status} == {}
