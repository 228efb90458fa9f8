"""The limit on a pass's layer calls. Counting them is far quicker than recording them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch.capture.boundaries import intercepted
from divergence.sides.torch.trees import Batch

MOST_CALLS = 100_000
MOST_CALLS_OF_A_SCRIPT = (
    20_000  # unless --steps asks for more. Its code runs once, so it cannot be counted first
)
COUNTED_FROM = 2_000  # a pass that gets this far is counted before it goes on


class ManyCalls(BaseException):
    """Ends a pass that should be counted first. The model's own handlers must not catch it."""


def too_many() -> DivergenceError:
    return DivergenceError(
        f"The model makes more than {MOST_CALLS:,} layer calls in one pass, which is the limit. "
        "Pass --depth N, so that deeper layers count as their parents' own code, or a shorter batch."
    )


def why_not_recorded(limit: int) -> str:
    more = f", or --steps N to record up to {MOST_CALLS:,}" if limit < MOST_CALLS else ""
    return f"it makes over {limit:,} layer calls; pass --depth N to leave out the deeper layers{more}"


def require_few_enough(layers: Mapping[str, nn.Module], run_model: Callable[[], Any]) -> None:
    calls = 0

    def count(name: str, layer: nn.Module, run: Callable[..., Any], batch: Batch) -> Any:
        nonlocal calls
        if (calls := calls + 1) > MOST_CALLS:
            raise too_many()
        return run(*batch[0], **batch[1])

    with intercepted(layers, count, lambda _: None):
        run_model()
