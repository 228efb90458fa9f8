"""A mistake in our own code is a crash. It never passes for a layer that cannot be run again."""

import pytest

import divergence
from divergence.sides.torch.replay.guided_replay import GuidedReplay
from tests.support import zoo
from tests.support.faults import PAIR, planted, scaled
from tests.support.ways import record


@pytest.fixture
def broken_replay(monkeypatch):
    """Our code then raises a TypeError, since it calls what is no function."""
    monkeypatch.setattr(GuidedReplay, "_converted", None)


def test_in_a_comparison(broken_replay, verdict):
    with planted("convolution", scaled(1.00005)):
        assert verdict("compare", "tests.support.zoo:cnn", "--devices", PAIR) == (2, None)


def test_in_the_float64_check_of_a_trace(broken_replay, tmp_path):
    with pytest.raises(TypeError):
        record(tmp_path / "a.h5", *zoo.cnn())


def test_after_a_script_it_is_in_the_trace_and_blocks_agreement(broken_replay, tmp_path):
    model, x = zoo.cnn()
    with divergence.record(tmp_path / "a.h5"):
        model(x)
    result = divergence.diff(tmp_path / "a.h5", tmp_path / "a.h5")
    assert result.exit_status == 2 and any("TypeError" in item.reason for item in result.unchecked)
