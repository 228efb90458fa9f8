"""Turns what the user named into a model and a batch."""

from divergence.runtime.loaders.code import resolve
from divergence.runtime.loaders.load import from_objects, load, load_batches, load_targets

__all__ = ["from_objects", "load", "load_batches", "load_targets", "resolve"]
