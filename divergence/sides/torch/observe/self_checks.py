"""What one side can tell about itself exactly, however far it has drifted from another."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from divergence.sides.torch import distributed, tensors, trees
from divergence.sides.torch.observe.tensor_summaries import summarise
from divergence.trace.schema import Stored

_SAMPLE = 16  # values of each weight
_KEPT_OUTPUTS = 32


class LatestOutputs:
    """The summaries of the latest outputs, and of their argmax. A script may feed those back."""

    def __init__(self) -> None:
        self._kept: deque[Stored] = deque(maxlen=_KEPT_OUTPUTS)

    def note(self, outputs: dict[str, Stored], leaves: trees.Leaves) -> None:
        self._kept += outputs.values()
        plain = (distributed.local(t) for _, t in leaves if tensors.is_readable(t) and tensors.is_dense(t))
        scores = next((t for t in plain if t.is_floating_point() and t.dim() > 1 and t.numel()), None)
        if scores is not None and scores.element_size() > 1:  # float8 has no argmax
            self._kept.append(summarise([scores.detach().argmax(-1)], as_whole=False).whole)

    def among(self, given: dict[str, Stored]) -> tuple[str, ...]:
        return tuple(path for path, tensor in given.items() if tensor in self._kept)


class WeightSample:
    """A few values of each weight of an optimizer, as its step left them."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = [weakref.ref(weight) for weight in weights]
        self._sizes, self._values = self._read()

    def _read(self) -> tuple[list[int], torch.Tensor]:
        alive = (weight for reference in self._weights if (weight := reference()) is not None)
        pieces = [distributed.local(weight).detach() for weight in alive]
        pieces = [
            p for p in pieces if tensors.is_readable(p) and tensors.is_dense(p) and p.is_floating_point()
        ]
        samples = [
            piece.reshape(-1)[:: piece.numel() // _SAMPLE + 1].to(pieces[0].device, torch.float32)
            for piece in pieces
        ]
        return [piece.numel() for piece in pieces], torch.cat(samples).cpu() if samples else torch.zeros(0)

    def moved(self) -> float:
        """How far they have moved since they were last read, as a share of their norm."""
        sizes, before = self._sizes, self._values.nan_to_num(0, 0, 0)
        self._sizes, self._values = self._read()
        if sizes != self._sizes:  # as when a rank has gathered its shards
            return 0.0
        return float((self._values.nan_to_num(0, 0, 0) - before).norm() / (before.norm() or 1.0))


@dataclass
class SampleWeight:
    """One weight that stands for all of an optimizer's: the one that had the largest gradient."""

    weight: weakref.ref[torch.Tensor]
    state: list[float]  # the norms of the optimizer's state for it, as the step left that
    was_cleared: bool | None = None  # its gradient, before a backward pass since then. None if there was none


def state_norms(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> list[float]:
    state = [t for _, t in trees.split(dict(optimizer.state.get(weight, {})))[1] if tensors.is_readable(t)]
    return summarise(state, with_checksum=False).norms if state else []
