"""Results made by hand, so that no hardware can alter what the reports must say."""

from __future__ import annotations

import math
from dataclasses import replace

from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.numerics.pattern import Element, Pattern
from divergence.numerics.ulp import Ulp
from divergence.report import html, json_report, markdown, terminal
from divergence.trace.result import Cost, Curves, Effect, Finding, Place, Repeats, Result, Row
from divergence.trace.schema import Experiment, Header, Op, SideInfo, Stored, Unchecked

ULP = Ulp("float32", 1190, 2200, 2301, (5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 40, 900, 79))
FOR_PEOPLE = {
    "terminal": terminal.plain,
    "all": lambda result: terminal.plain(result, True),
    "markdown": markdown.render,
    "html": html.render,
}
FORMATS = {**FOR_PEOPLE, "json": json_report.render}


def apart(rel: float, **fields) -> Difference:
    return Difference(
        **{"distance": rel, "scale": 1.0, "other_scale": 1.0, "worst": rel, "ulp": ULP, **fields}
    )


def header(command: str = "compare", second: str = "cuda", tf32: str = "on") -> Header:
    sides = [
        SideInfo("cpu", {"torch": "2.13.0", "python": "3.11.7"}, {"tf32": "off", "threads": "2"}),
        SideInfo(second, {"torch": "2.11.0", "python": "3.11.7"}, {"tf32": tf32, "threads": "2"}),
    ]
    return Header(command, "net.pt", "seeded, 4x3x32x32", f"divergence {command} net.pt", sides)


def fault(layer: str = "block2.conv", **fields) -> Finding:
    given = Stored("float32", (4, 8, 16, 16), strides=(2048, 1, 128, 8), ref="input")
    operands = given, Stored("float32", (8, 8, 3, 3), ref="weight")
    arguments = {"groups": 1, "input": {"tensor": 0}, "weight": {"tensor": 1}, "bias": None}
    worst = (Element((1, 7, 2, 3), (0.5, 0.5625)),)
    pattern = Pattern("only in the last channel", 1024, 8192, worst, ((1e-7, 0.0), (1e-7, 0.1)), ("a", "b"))
    finding = Finding(
        layer, 0, "forward", "kernel", side=1, confirmed=True, type="Conv2d", tensor="its output",
        source="net.py:12: y = self.conv(x)", detail="convolution disagrees with float64", layers=[layer],
        difference=apart(1e-4), limit=Limit(7.6e-6, 6e-5), errors=(2e-7, 1e-4), pattern=pattern,
        op=Op("convolution", "forward", arguments=arguments, operands=operands),
        experiments=[Experiment("layout=contiguous", 1, 1e-4), Experiment("cudnn=off", 1, 2e-7, True)],
        cost=Cost("outputs", 4e-3, 2e-4),
    )  # fmt: skip
    return replace(finding, **fields)


def tf32(**fields) -> Finding:
    finding = fault(
        "stem", reason="tf32", layers=["stem", "block1.conv", "head"],
        detail="TF32 keeps 10 of float32's 23 mantissa bits", cost=Cost("outputs", 4e-3, 3.9e-3),
        experiments=[Experiment("tf32=off", 1, 0.0, True)],
    )  # fmt: skip
    return replace(finding, **fields)


def rows(names: list[str], guilty: set[str]) -> list[Row]:
    found, tainted = [], False
    for phase, ordered in (("forward", names), ("backward", names[::-1])):
        for n, name in enumerate(ordered):
            wrong = phase == "forward" and name in guilty
            tainted |= wrong
            status = "diverged" if wrong else "inherited" if tainted else "rounding"
            own = 1e-4 if wrong else 1e-7 * (n % 5)
            found.append(Row(name, 0, phase, "Conv2d", status, 1e-4 if tainted else 2e-7, own, 7.6e-6, ULP))
    return found


def result(*findings: Finding, names: list[str] | None = None, **fields) -> Result:
    names = names or ["stem", "block1.conv", "block1.act", "block2.conv", "block2.act", "head", ""]
    made = Result(
        header(), "diverged" if findings else "rounding", list(findings), 1.0, len(names), path="result.h5",
        rows=rows(names, {name for finding in findings for name in finding.layers}),
        outputs=[Effect("logits", apart(4e-3 if findings else 2e-7), int(bool(findings)), 4)],
    )  # fmt: skip
    return replace(made, **fields)


def repeated(*findings: Finding, **fields) -> Result:
    repeats = Repeats(**{"runs": 6, "fresh": 3, "outcomes": 1, **fields})
    sides = [header().sides[1]] * 2
    verdict = "diverged" if findings else "identical"
    return result(*findings, header=replace(header("repeat"), sides=sides), repeats=repeats, verdict=verdict)


def trained(steps: int = 100) -> Result:
    gaps = [0.0] + [10 ** (6 * n / (steps - 1) - 8) for n in range(1, steps)]
    curves = Curves(list(range(steps)), ([], []), gaps, gaps, [g * 3 for g in gaps], [g * 3 for g in gaps])
    return result(curves=curves, first_bits=Place(15, "backward", "head"))


def recorded(*findings: Finding, command: str = "record") -> Result:
    one = replace(header(command), sides=header().sides[1:])
    return result(*findings, header=one, verdict="recorded", rows=[], outputs=[], path="cloud.h5")


def huge(calls: int = 5000, findings: int = 200, filler: str = "encoder.block.") -> Result:
    """Long names, many of everything, and heatmaps that do not compress."""
    names = [f"{filler * 30}{n}" for n in range(calls)]
    noise = tuple(tuple(10.0 ** -((r + c) % 8) if c % 9 else math.inf for c in range(48)) for r in range(48))
    pattern = replace(fault().pattern, heatmap=noise, text=filler * 99)
    long = {"detail": filler * 99, "source": filler * 99, "type": filler * 9, "pattern": pattern}
    found = [fault(name, **long) for name in names[calls // 2 :][:findings]]
    made = result(
        *found, names=names, notes=[f"{n} {filler * 99}" for n in range(300)], curves=trained().curves
    )
    made.unchecked = [Unchecked(name, filler * 50, essential=n < 9) for n, name in enumerate(names[:300])]
    made.header.sides[0].environment.update({f"{n}{filler * 9}": filler * 99 for n in range(200)})
    return made


def named(name: str) -> Result:
    """`name` in every string that a model or a stranger's file can choose."""
    finding = fault(name, type=name, source=name, tensor=name, detail=name)
    finding.pattern = replace(finding.pattern, text=name, axes=(name, name))
    finding.op = replace(finding.op, name=name)
    finding.experiments.append(Experiment(name, 1, note=name))
    made = result(finding, fault(f"{name}2"), names=[name, f"{name}2"], notes=[name])
    made.unchecked = [Unchecked(name, name)]
    made.header = replace(made.header, model=name, batch=name, command_line=name)
    made.header.sides[1].environment.update({name: name})
    return made
