"""A script for a module that is wrong only when compiled: its ATen ops, run eagerly and compiled."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from divergence.repro.case import Arguments, Code, checked_name, checked_op, literal, unfit
from divergence.repro.operands import Operand
from divergence.spec import SideSpec
from divergence.trace.reader import Trace
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Op

_BACKENDS = {"Dynamo": "eager", "AOTAutograd": "aot_eager", "Inductor": "inductor"}
_SCRIPT = '''\
"""torch.compile with the back end {backend} gives another {what} than eager PyTorch for these ops.

The inputs are {origin}.
Exit status: 1 while that is so, 0 when it is gone, 2 if the script cannot run.
"""

import sys

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))  # a crash is not the bug

import torch

DEVICE = "{device}"
aten = torch.ops.aten


def inputs():
    {inputs}
    return [{names}]


def run({names}):
    {steps}
    return [{results}]


def results(function):
    tensors = inputs()
    leaves = [tensors[position].requires_grad_() for position in {differentiated}]
    made = function(*(t.clone() if t.requires_grad else t for t in tensors))
    if not leaves:
        return made
    made = [t for t in made if t.requires_grad]
    torch.manual_seed(0)
    seeds = [torch.randn(t.shape).to(t) for t in made]
    return [g for g in torch.autograd.grad(made, leaves, seeds, allow_unused=True) if g is not None]


def error(got, want):
    gap = (got.double() - want.double()).abs().nan_to_num(torch.inf, torch.inf)
    gap[(got == want) | (got.isnan() & want.isnan())] = 0
    return (gap.norm() / (want.double().nan_to_num(0, 0, 0).norm() + 1e-150)).item()


if __name__ == "__main__":
    eager, compiled = results(run), results(torch.compile(run, backend="{backend}"))
    worst, limit = max(map(error, compiled, eager)), {limit:.2g}
    print(f"torch {{torch.__version__}} on {{DEVICE}}: error {{worst:.3g}}, limit {{limit:.3g}}")
    print("FAIL" if worst > limit else "OK")
    sys.exit(1 if worst > limit else 0)
'''


@dataclass(frozen=True)
class Reproducer:
    backend: str
    is_registered: bool  # by the user's own code, so the script must import that first
    operands: list[Operand]
    fields: dict[str, Any]

    def script(self, seed: int | None) -> str:
        """With no seed, it reads `data()` from the .bin file beside it."""
        if seed is not None:
            lines = [f"torch.manual_seed({seed})", *(line for o in self.operands for line in o.drawn(False))]
        else:
            lines = ['with open(__file__[:-3] + ".bin", "rb") as file:', "    raw = bytearray(file.read())"]
            start = 0
            for operand in self.operands:
                lines += operand.loaded(start)
                start += len(operand.memory())
        origin = "real, from the .bin file of the same name" if seed is None else "synthetic"
        return _SCRIPT.format(backend=self.backend, origin=origin, inputs="\n    ".join(lines), **self.fields)

    def data(self) -> bytes:
        return b"".join(operand.memory() for operand in self.operands)


class _GraphArguments(Arguments):
    def read(self, parameter: str, value: Any, suffix: str = "") -> Any:
        match value:
            case {"step": int(step), "result": int(position)}:
                return _code(_made(step, position))
            case {"tensor": int(position)} if 0 <= position < len(self.operands):
                return _code(self.operands[position].name)
        return super().read(parameter, value, suffix)


def _code(text: str) -> Code:
    return Code(text, text, is_tensor=True)


def _made(step: int, position: int) -> str:
    return f"t{abs(step)}" + (f"[{position}]" if position >= 0 else "")


def of_finding(trace: Trace, result: Result, finding: Finding) -> Reproducer:
    graph, sides = finding.graph, result.header.sides
    if graph is None or not all(stored.ref for stored in graph.inputs):
        raise unfit("a compiled layer that is too long, or was stored without its inputs")
    if finding.side not in range(len(sides)) or finding.side is None:
        raise unfit("a finding on a side that it does not describe")
    reader = _GraphArguments(trace, Op("graph", "forward", operands=graph.inputs))
    for position in range(len(graph.inputs)):
        reader.tensor(f"x{position}", position)
    steps = []
    for number, op in enumerate(graph.steps):
        name, overload = checked_op(op)
        given = [
            (checked_name(key, "parameter name"), reader.read(key, value))
            for key, value in op.arguments.items()
        ]
        words = [literal(value) if key == "self" else f"{key}={literal(value)}" for key, value in given]
        steps.append(f"t{number} = aten.{name}.{overload}({', '.join(words)})")
    own = sides[finding.side].settings.get("compile", "inductor")
    backend, backward = _BACKENDS.get(finding.stage or "", own), finding.phase == "backward"
    if not re.fullmatch(r"\w{1,40}", backend, re.ASCII):
        raise unfit(f"the back end {backend[:60]!r}")
    fields = {
        "what": "gradient" if backward else "result",
        "device": SideSpec.parse(sides[finding.side].spec).device,
        "names": ", ".join(operand.name for operand in reader.operands),
        "steps": "\n    ".join(steps),
        "results": ", ".join(_made(*place) for place in graph.results),
        "differentiated": list(graph.differentiated) if backward else [],
        "limit": min(finding.limit.rel if finding.limit else 0.0, 0.5),
    }
    return Reproducer(backend, backend not in _BACKENDS.values(), reader.operands, fields)
