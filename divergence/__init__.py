"""Find the first layer where a PyTorch model differs between two devices, machines or runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["DivergenceError", "compare", "diff", "open_trace", "record", "repeat", "testing"]

from divergence.errors import DivergenceError

if TYPE_CHECKING:
    from divergence import testing
    from divergence.api import compare, diff, open_trace, record, repeat


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` imports neither NumPy nor h5py.
    if name == "testing":
        return import_module("divergence.testing")
    if name in __all__:
        return getattr(import_module("divergence.api"), name)
    raise AttributeError(f"module 'divergence' has no attribute {name!r}")
