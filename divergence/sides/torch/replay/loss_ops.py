"""Tests the ops of a loss, which runs outside every layer, each on the very operands that it got."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from divergence.sides.torch import internals, tensors, trees
from divergence.sides.torch.replay.inspector import Inspector
from divergence.terms import Phase
from divergence.trace.schema import OF_THE_LOSS, Diagnosis, Store


class _OfEveryOp(Inspector):
    _keeps_candidates = False

    def _place_of_op(self) -> tuple[Phase, bool, str | None, int]:
        return "backward" if internals.running_node() else "forward", True, None, 0


class LossArguments:
    """A copy of a loss's arguments, which waits on the host."""

    def __init__(self, arguments: Any) -> None:
        self._skeleton, leaves = trees.split(arguments)
        with internals.unwatched():
            self._tensors = {
                path: (tensor.detach().to("cpu", copy=True), tensor.device, tensor.requires_grad)
                for path, tensor in leaves
            }

    def diagnoses(self, loss: Callable[..., Any], store: Store) -> list[Diagnosis]:
        """Run the loss on them, forward and backward. Gives nothing if all its ops are right."""
        leaves: list[torch.Tensor] = []

        def restored(path: str, _: object) -> torch.Tensor:
            values, device, requires_grad = self._tensors[path]
            tensor = values.to(device, copy=True)
            if not (requires_grad and tensors.is_dense(tensor)):
                return tensor
            leaves.append(torch.zeros((), requires_grad=True))
            return tensors.differentiable(leaves[-1], tensor)

        inspector = _OfEveryOp(store, rerun=False, thorough=False)
        with torch.inference_mode(False), torch.enable_grad():
            given = trees.map_leaves(self._skeleton, restored)
            with inspector:
                value = loss(*given)
                if value.requires_grad and leaves:
                    torch.autograd.backward(value, torch.ones_like(value), inputs=leaves)
        wrong = [op for op in inspector.wrong if not op.merged]
        return [Diagnosis(OF_THE_LOSS, (wrong[0],))] if wrong else []
