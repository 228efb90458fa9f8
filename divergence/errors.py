"""Expected failures. The command line prints them without a traceback and exits 2."""


class DivergenceError(Exception):
    """The sides could not be compared. The message names the cause, then the remedy."""


class ReplayError(DivergenceError):
    """One layer call could not be run again on its own."""


def summary(error: BaseException) -> str:
    """An exception as one short line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
