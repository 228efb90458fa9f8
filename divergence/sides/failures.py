"""Whose fault an exception in a pass is."""

from __future__ import annotations

import traceback
from pathlib import Path


def raise_if_ours(error: Exception) -> None:
    """A mistake in our own code is a crash. It must never pass for the model's."""
    if isinstance(error, NameError | AttributeError | KeyError | AssertionError | ImportError):
        file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        is_model = file.parent.name == "loaders"  # saved graphs are run by code there
        if file.is_relative_to(Path(__file__).parents[1]) and not is_model:
            raise error
