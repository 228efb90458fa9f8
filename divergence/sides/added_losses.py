"""What a recording holds of a Keras model's added losses. Those of earlier releases hold nothing."""

from __future__ import annotations

from divergence.terms import ADDED_LOSS, ADDED_LOSS_COUNT
from divergence.trace.schema import Recording


def records_added_losses(recording: Recording) -> bool:
    """Whether it would hold them, if the model added any."""
    return any(ADDED_LOSS_COUNT in call.arguments for call in recording.calls[:1])


def differentiates_added_losses(recording: Recording) -> bool:
    return any(entry.path.startswith(ADDED_LOSS) for entry in recording.role("output_grad"))
