"""NumPy's .npy and .npz files, which are read so that they cannot run code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import reading


def read_numpy(path: Path) -> Any:
    """An array; from an archive, a tuple of its unnamed arrays or a dict of its named ones."""
    with reading(path, "a NumPy file"), path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            named = dict(content)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise DivergenceError(
                f"{path} holds pickled Python objects, not numbers. "
                "Save arrays of one shape each: np.savez('batch.npz', ids=ids, mask=mask)."
            ) from None
    return tuple(named.values()) if list(named) == [f"arr_{i}" for i in range(len(named))] else named
