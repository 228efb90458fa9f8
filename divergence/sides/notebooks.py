"""Runs a notebook's cells in this process with IPython, which is what Jupyter's kernel runs them with."""

from __future__ import annotations

import asyncio
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError, summary


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def code_cells(path: Path) -> list[Any]:
    import nbformat

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as about a cell with no id
        try:
            notebook = nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
            language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
            cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
        except (ValueError, AttributeError, TypeError, KeyError, nbformat.ValidationError) as error:
            raise DivergenceError(
                f"{path} could not be read as a notebook ({summary(error)}). Save it again from Jupyter."
            ) from None
    if not language.lower().startswith("python"):
        raise DivergenceError(f"{path} is a notebook for {language}. Name one for Python.")
    return cells


def run(path: Path) -> int:
    """As "Run All" does: in the notebook's folder, and up to the first cell that fails. Gives the status."""
    from IPython.core.compilerop import CachingCompiler
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    class Compiler(CachingCompiler):
        def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
            return f"{path.name} cell {shell.cell_number}"

    class Shell(InteractiveShell):
        cell_number = 0

        def enable_gui(self, gui: str | None = None) -> None:
            """For `%matplotlib`. No figure is shown."""

    cells = code_cells(path)
    os.chdir(path.resolve().parent)
    sys.path.insert(0, "")
    os.environ.setdefault("MPLBACKEND", "agg")  # `plt.show()` must not wait for a window to close
    config = Config({"HistoryManager": {"enabled": False}})
    shell = Shell.instance(config=config, compiler_class=Compiler, colors="nocolor")
    for name in ("autosave", "clear"):  # these act on Jupyter's page
        shell.register_magic_function(lambda line: None, magic_name=name)
    # Jupyter's cells run inside an event loop. `asyncio.run` would take Ctrl-C for itself.
    return asyncio.new_event_loop().run_until_complete(_run_cells(shell, cells))


async def _run_cells(shell: Any, cells: list[Any]) -> int:
    for shell.cell_number, cell in enumerate(cells, 1):
        tags = cell.get("metadata", {}).get("tags", ())
        if "skip-execution" in tags:
            continue
        code = shell.transform_cell(cell.source)
        if shell.should_run_async(cell.source, transformed_cell=code):
            outcome = await shell.run_cell_async(cell.source, store_history=True, transformed_cell=code)
        else:
            outcome = shell.run_cell(cell.source, store_history=True)
        await asyncio.sleep(0)  # the tasks that it made get their turn
        error = outcome.error_before_exec or outcome.error_in_exec
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise error
        if error and "raises-exception" not in tags:
            return 1
    return 0
