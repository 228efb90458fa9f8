"""Puts a model and its batch together."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from divergence.runtime.loaders.code import resolve
from divergence.runtime.subject import Subject
from divergence.runtime.trees import Batch
from divergence.spec import Source


def as_batch(value: Any) -> Batch:
    if isinstance(value, dict):
        return (), value
    return (value, {}) if type(value) is tuple else ((value,), {})


def load(source: Source, need_batch: bool = True) -> Subject:
    """Without `need_batch`, a trace supplies the batch, and none is inferred."""
    model, batch = resolve(source.model)()
    return Subject(model, as_batch(batch), source.model, "the batch that the model carries")


def from_objects(model: nn.Module, batch: Any = None, need_batch: bool = True) -> Subject:
    """A caller's live model, which must be left as it is."""
    return Subject(model, as_batch(batch), type(model).__name__, "the batch that was passed")


def load_batches(reference: str, subject: Subject) -> list[tuple[Batch, torch.Tensor | None]]:
    """`--batches`: a sequence of batches, each with its targets if it has any."""
    raise NotImplementedError


def load_targets(reference: str) -> torch.Tensor:
    raise NotImplementedError
