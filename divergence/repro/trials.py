"""Runs scripts in child processes: many candidates in one, and the final script in a fresh one."""

from __future__ import annotations

import json
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from divergence import cleanup
from divergence.errors import DivergenceError
from divergence.sides import plugins

# Answers each path with what that script's check() gives. The real stdout is kept from the kernels.
_DRIVER = """\
import sys
sys.path[:] = [p for p in sys.path if p]
import json, os, runpy
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    try:
        answer = {"value": runpy.run_path(json.loads(line))["check"]()}
    except Exception as error:
        answer = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
    print(json.dumps(answer), file=answers, flush=True)
"""
# torch.ops.aten also holds TorchScript's built-ins, which have no kernel and may do anything.
_PROBE = """\
import torch
{imports}
def check():
    name, overload, device = {name!r}, {overload!r}, {device!r}
    op = getattr(getattr(torch.ops.aten, name, None), overload, None)
    computes = isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())
    computes = computes and not op.is_view
    computes = computes and (op._schema.is_mutable or "Tensor" in str(op._schema).split("->")[-1])
    try:
        present = torch.ones(1, device=device).item() == 1
    except Exception:
        present = False
    return str(torch.__version__), computes, present
"""


class TrialFailed(Exception):
    """The script raised, or its process died."""


@dataclass(frozen=True)
class Machine:
    torch: str
    knows_op: bool  # as an ATen op that computes
    has_device: bool


class Trials:
    """One child process, started again if a kernel kills it."""

    def __init__(self, folder: Path) -> None:
        self.script = folder / "trial.py"
        self._child: Popen[str] | None = None
        self._running = ExitStack()

    def close(self) -> None:
        self._child = None
        self._running.close()

    def check(self, source: str) -> Any:
        self.script.write_text(source, "utf-8")
        child = self._child = self._child or self._running.enter_context(
            cleanup.child_process(
                [sys.executable, "-c", _DRIVER], stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True
            )
        )
        assert child.stdin and child.stdout
        with suppress(OSError):  # the missing answer reports it
            print(json.dumps(str(self.script)), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            status = child.wait()
            self.close()
            raise TrialFailed(f"its process ended with status {status}")
        answer = json.loads(line)
        if "failure" in answer:
            raise TrialFailed(answer["failure"])
        return answer["value"]

    def probe(self, name: str, overload: str, device: str) -> Machine:
        imports = "".join(f"import {module}\n" for module in plugins.names())
        try:
            return Machine(
                *self.check(_PROBE.format(name=name, overload=overload, device=device, imports=imports))
            )
        except TrialFailed as failure:
            raise DivergenceError(
                f"repro runs its script, and torch does not start here ({failure}). Install torch"
                + (", and what --import names." if imports else ".")
            ) from None


def run_fresh(script: Path) -> tuple[int, str]:
    """The script's exit status, and the line that says why."""
    command = [sys.executable, str(script)]
    with cleanup.child_process(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True) as child:
        printed, errors = child.communicate()
    if child.returncode in (0, 1) and printed.endswith(("OK\n", "FAIL\n")):
        return child.returncode, printed.splitlines()[-2]
    return 2, (errors.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
