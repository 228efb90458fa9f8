"""The command line. Commands import what they need when they run, which keeps `--help` quick."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from divergence.cli import streams
from divergence.errors import DivergenceError, summary

_RUN_A_MODEL = ("compare", "record", "repeat", "check", "demo")


def _status_of(command: Callable[[], int]) -> int:
    """A crash is 2, never the 1 that means divergence."""
    try:
        return command()
    except SystemExit as stop:  # from the parser, or from the model's own code
        return stop.code if stop.code in (0, 130) else 2
    except KeyboardInterrupt:
        return 130
    except DivergenceError as error:
        streams.fail(str(error))
    except MemoryError:
        streams.fail("This machine ran out of memory. Use a smaller batch, --no-backward or --layers.")
    except BaseException as error:  # a panic in a Rust library is no Exception
        with suppress(OSError):
            traceback.print_exc()
        streams.fail(
            f"divergence itself failed ({summary(error)}). Please report this, with the lines above."
        )
    return 2


def _dispatch(arguments: list[str]) -> int:
    from divergence.cli.app import Finished, app

    if sys.platform == "win32" and arguments[:1] != ["run"]:  # its shells leave ~ to the program
        arguments = [os.path.expanduser(word) if word[:2] in ("~/", "~\\") else word for word in arguments]
    try:
        app(arguments, prog_name="divergence", obj=arguments)
    except Finished as finished:
        return finished.status
    return 2


def run(arguments: list[str]) -> int:
    """Run one command in this process, and give its exit status."""
    return _status_of(lambda: _dispatch(arguments))


def main() -> None:
    arguments = sys.argv[1:]
    runs_a_model = bool(arguments) and arguments[0] in _RUN_A_MODEL and "--help" not in arguments

    def command() -> int:
        with streams.answering(alone=runs_a_model):
            return run(arguments)

    streams.prepare()
    if runs_a_model:
        from divergence.cli.supervisor import supervised

        sys.exit(_status_of(lambda: supervised(command)))
    sys.exit(command())
