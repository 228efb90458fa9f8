"""Turns what the user named into a model and a batch."""

from divergence.sides.torch.loaders.code import resolve
from divergence.sides.torch.loaders.load import from_objects, load, load_batches, load_targets

__all__ = ["from_objects", "load", "load_batches", "load_targets", "resolve"]
