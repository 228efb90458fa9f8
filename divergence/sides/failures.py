"""Whose fault an exception in a pass is."""

from __future__ import annotations

import dis
from pathlib import Path

from divergence.errors import DivergenceError

# A framework's kernels raise these from no frame of their own, and so does a full machine.
_FROM_ANYWHERE = (RuntimeError, MemoryError, OSError, DivergenceError)


def raise_if_ours(error: Exception) -> None:
    """A mistake in our own code is a crash. It must never pass for the model's, or for a failed replay.

    Our code was the last to run also when it only handed a call on with `function(*args)`. That is not ours.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, _FROM_ANYWHERE):
        return
    code = last.tb_frame.f_code
    file, is_handed_on = Path(code.co_filename), dis.opname[code.co_code[last.tb_lasti]] == "CALL_FUNCTION_EX"
    is_model = file.parent.name == "loaders"  # saved graphs are run by code there
    if file.is_relative_to(Path(__file__).parents[1]) and not (is_model or is_handed_on):
        raise error
