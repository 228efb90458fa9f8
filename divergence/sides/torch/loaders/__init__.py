"""Turns what the user named into a model and a batch."""

from divergence.sides.torch.loaders.load import from_objects, load, load_batches, load_targets, read_value

__all__ = ["from_objects", "load", "load_batches", "load_targets", "read_value"]
