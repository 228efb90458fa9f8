"""Expected failures. The command line prints them without a traceback and exits 2."""

import signal


class DivergenceError(Exception):
    """The sides could not be compared. The message names the cause, then the remedy."""


class ReplayError(DivergenceError):
    """One layer call could not be run again on its own."""


def summary(error: BaseException) -> str:
    """An exception as one short line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def ending(status: int) -> str:
    """How a process ended, from its return code."""
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    # Windows gives a crash a status such as 0xC0000005.
    return f"crashed with status 0x{status:X}" if status >= 1 << 31 else f"exited with status {status}"
