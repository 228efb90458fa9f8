"""Replays on a CPU what `make gpu-evidence` left, from tests/fixtures/cuda or from DIVERGENCE_TEST_TRACES."""

import os
from pathlib import Path

import pytest

import divergence
from tests.conftest import ROOT
from tests.support import portable

KEPT = ROOT / "tests" / "fixtures" / "cuda"
FOLDER = Path(os.environ.get("DIVERGENCE_TEST_TRACES", KEPT))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="no trace from a CUDA card is kept yet")


@pytest.mark.parametrize("model", portable.MODELS)
@pytest.mark.parametrize("side", ["default", "exact"])
def test_a_healthy_model_differs_only_by_tf32(model, side):
    path = FOLDER / f"{model}-{side}.h5"
    result = divergence.compare(portable.MODELS[model]()[0], against=path, allow=["precision"])
    assert result.exit_status == 0 and path.stat().st_size < 1e6
    assert {finding.reason for finding in result.findings} <= ({"tf32"} if side == "default" else set())
    assert FOLDER != KEPT or "not a GPU" not in result.header.sides[0].environment["hardware"]


def test_no_op_of_the_card_is_wrong():
    with divergence.open_trace(FOLDER / "check.h5") as trace:
        checked = trace.result().checked
    assert [each for each in checked if each.status in ("wrong", "unclear")] == []
    assert sum(each.status == "right" for each in checked) > 0.9 * len(checked)
