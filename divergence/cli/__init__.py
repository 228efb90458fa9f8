"""The command line. Commands import what they need when they run, which keeps `--help` quick."""

from __future__ import annotations

import sys
import traceback

from divergence.errors import DivergenceError, summary

_RUN_A_MODEL = ("compare", "record", "repeat", "demo")


def run(arguments: list[str]) -> int:
    """Run one command and give its exit status. A crash is 2, never the 1 that means divergence."""
    from divergence.cli.app import Finished, app
    from divergence.cli.output import fail

    try:
        app(arguments, prog_name="divergence", obj=arguments)
    except Finished as finished:
        return finished.status
    except SystemExit as stop:  # from the parser, or from the model's own code
        return stop.code if stop.code in (0, 130) else 2
    except DivergenceError as error:
        fail(str(error))
    except MemoryError:
        fail("This machine ran out of memory. Use a smaller batch, --no-backward or --layers.")
    except Exception as error:
        traceback.print_exc()
        fail(f"divergence itself failed ({summary(error)}). Please report this, with the lines above.")
    return 2


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] and arguments[0] in _RUN_A_MODEL and "--help" not in arguments:
        from divergence.cli.supervisor import supervised

        sys.exit(supervised(lambda: run(arguments)))
    sys.exit(run(arguments))
