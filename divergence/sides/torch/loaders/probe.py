"""Tries batches on a model, and leaves it as it was."""

from __future__ import annotations

import inspect
import warnings
from functools import cached_property
from typing import Any

import torch

from divergence.sides.loading import code
from divergence.sides.torch import trees
from divergence.sides.torch.loaders.graphs import GraphAnatomy
from divergence.sides.torch.subject import Placement, Subject, convert, for_pass, install
from divergence.sides.torch.trees import Batch

CPU = torch.device("cpu")


def signature_of(subject: Subject) -> inspect.Signature:
    if isinstance(subject.anatomy, GraphAnatomy):
        return subject.anatomy.signature
    return inspect.signature(subject.model.forward)


def float_dtypes(subject: Subject) -> list[torch.dtype]:
    """The dtypes of the model's weights, the first layer's first."""
    state = list(subject.state().values())
    weights = [t for t in state if isinstance(t, torch.nn.Parameter)] or state
    return list(dict.fromkeys(t.dtype for t in weights if t.dtype.is_floating_point and t.dtype.itemsize > 1))


def is_lazy(model: torch.nn.Module) -> bool:
    """Whether a call would make weights, which a probe must not do."""
    return any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _no_batch_helps(error: Exception) -> bool:
    lacks_forward = isinstance(error, NotImplementedError) and 'the required "forward"' in str(error)
    return lacks_forward or isinstance(error, OSError)


class Probe:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @cached_property
    def _state(self) -> Placement:
        # A copy, because a forward pass may write to its weights. The gradients to come are as large.
        return convert(self.subject.state(), lambda tensor: tensor.to(CPU, copy=True))

    def run(self, batch: Batch) -> list[tuple[int, ...]] | Exception:
        """The shapes of the outputs on the CPU in eval mode, or an error that the batch may have caused."""
        subject, state = self.subject, for_pass(self._state)
        layers = subject.layers.values()
        args, kwargs = trees.map_batch(batch, lambda _, tensor: tensor.detach().to(CPU, copy=True))
        with (
            subject.borrowed(layers, state),
            code.running(f"Running {subject.description}"),
            subject.anatomy.scope(CPU),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            install(state, layers)
            for layer in layers:  # not by eval(), which a model may override to do more
                vars(layer)["training"] = False
            try:
                result: Any = subject.model(*args, **kwargs)
            except Exception as error:
                if _no_batch_helps(error):
                    raise
                return error.with_traceback(None)
        return [tuple(t.shape) for _, t in trees.split(result)[1] if not t.is_nested]

    def accepts(self, batch: Batch) -> bool:
        return not isinstance(self.run(batch), Exception)
