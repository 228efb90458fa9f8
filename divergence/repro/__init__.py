"""A short script for one guilty op. Nothing here imports torch; the scripts run in child processes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from divergence import cleanup
from divergence.errors import DivergenceError
from divergence.repro import compiled, script, search
from divergence.repro.case import Case, choose, of_finding, unfit
from divergence.repro.script import Draw
from divergence.repro.trials import Machine, TrialFailed, Trials, run_fresh
from divergence.trace.files import write_failure
from divergence.trace.reader import Trace


@dataclass(frozen=True)
class ReproOutcome:
    reproduced: bool  # the script exited 1 in a fresh process
    script: Path | None
    lines: list[str]  # for the user


def write(
    stored: Path, folder: Path, finding: int | None = None, with_data: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> ReproOutcome:  # fmt: skip
    """Write the reproducer of one finding into `folder`, and run it."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise DivergenceError(f"{folder} is not a folder. Give -o a folder, new or existing.")
    with Trace(stored) as trace:
        result = trace.result()
        position = choose(result, finding)
        if (chosen := result.findings[position - 1]).stage and result.header.sides[
            chosen.side or 0
        ].is_compiled:
            title = (
                f"Finding {position} of {len(result.findings)}: layer {chosen.layer!r} under {chosen.stage}."
            )
            outcome = _attempt_compiled(
                compiled.of_finding(trace, result, chosen), folder, with_data, progress
            )
            return ReproOutcome(outcome.reproduced, outcome.script, [title, *outcome.lines])
        case = of_finding(trace, result, position)
    title = (
        f"Finding {position} of {len(result.findings)}: aten.{case.name} in layer {chosen.layer!r}, "
        f"{'backward' if case.op.phase == 'backward' else 'forward'}, on {case.side.device}."
    )
    with cleanup.temporary_folder() as scratch, closing(Trials(scratch)) as trials:
        outcome = _attempt(trials, case, folder, with_data, progress)
    return ReproOutcome(outcome.reproduced, outcome.script, [title, *outcome.lines])


def _attempt(
    trials: Trials, case: Case, folder: Path, with_data: bool, progress: Callable[[str], None]
) -> ReproOutcome:
    real_script = script.render(case, None)
    progress("Running the op on the recorded tensors")
    machine = trials.probe(case.name, case.overload, case.side.device)
    if not machine.knows_op:
        raise unfit(f"{case.name}.{case.overload}, no computing ATen op of torch {machine.torch}")
    if not machine.has_device:
        verdict = f"Unverified: this machine has no {case.side.device}. Run the script where there is one."
        return _unproven(case, folder, with_data, verdict)
    if case.side.get("isa"):
        trials.close()  # the script must choose the instruction set before torch starts
    trials.script.with_suffix(".bin").write_bytes(script.data(case))
    try:
        real = search.Failure(*trials.check(real_script))
    except TrialFailed as failure:
        raise DivergenceError(
            f"aten.{case.name} cannot be run and judged by itself here ({failure}). "
            "Run repro with the torch version that made the result, or attach the report instead."
        ) from None
    # Stand-ins that fail where the real tensors pass would show some other problem.
    if not real.error > real.limit:
        return _unproven(case, folder, with_data, _not_reproduced(case, machine, real))
    progress("Trying synthetic inputs and smaller shapes")
    found = search.stand_in(trials, case, real)
    trials.close()
    if found is None and not with_data:
        return ReproOutcome(False, None, [
            "Only the real tensors reproduce it, and they may hold your data and weights.",
            "Nothing was written. To include them, add --with-data.",
        ])  # fmt: skip
    final, draw = found or (case, None)
    progress("Running the script in a fresh process")
    path = _save(final, draw, folder)
    status, said = run_fresh(path)
    verdict = ("Not reproduced", "Reproduced", "Could not be run")[status]
    lines = [f"{verdict} in a fresh process: {said}", *_contents(final, draw, path)]
    if draw is None:
        lines.append("Only the real tensors reproduce it.")
    elif final is not case:
        lines.append(f"The inputs shrank from {case.elements:,} to {final.elements:,} elements.")
    if draw and with_data:
        lines.append("The real tensors were not needed, so they are left out.")
    return ReproOutcome(status == 1, path, [*lines, *_caveats(case)])


def _attempt_compiled(
    case: compiled.Reproducer, folder: Path, with_data: bool, progress: Callable[[str], None]
) -> ReproOutcome:
    progress("Running the script in a fresh process")
    with cleanup.temporary_folder() as scratch:
        status, said = run_fresh(_write(scratch, case.script(seed=0), None))
        is_real = False
        if status == 0 and with_data:
            status, said = run_fresh(_write(scratch, case.script(seed=None), case.data()))
            is_real = status == 1
    path = _write(folder, case.script(None if is_real else 0), case.data() if is_real else None)
    lines = [f"{('Not reproduced', 'Reproduced', 'Could not be run')[status]} in a fresh process: {said}"]
    if is_real:
        lines.append(f"Wrote {path}, and your real tensors beside it. Share them only if they may be public.")
    else:
        lines.append(f"Wrote {path}. It needs only torch, and its inputs are seeded and synthetic.")
    if case.is_registered:
        lines.append(f"Add the import that registers the back end {case.backend}.")
    elif status == 0 and not with_data:
        lines.append("It may need the real tensors: try --with-data.")
    return ReproOutcome(status == 1, path, lines)


def _not_reproduced(case: Case, machine: Machine, real: search.Failure) -> str:
    measured = (
        f"gave the same bits in {script.RUNS} reruns"
        if case.op.varies
        else f"is within rounding (error {real.error:.2g}, limit {real.limit:.2g})"
    )
    return (
        f"Not reproduced: in plain torch {machine.torch} here, the op {measured}, even on the real tensors.\n"
        "The fault needs other hardware, another torch version, or code that your program loads."
    )


def _unproven(case: Case, folder: Path, with_data: bool, verdict: str) -> ReproOutcome:
    draw = None if with_data else Draw()
    path = _save(case, draw, folder)
    advice = [] if with_data else ["If it passes where the fault was seen, try --with-data."]
    return ReproOutcome(False, path, [verdict, *_contents(case, draw, path), *advice, *_caveats(case)])


def _contents(case: Case, draw: Draw | None, path: Path) -> list[str]:
    if draw:
        return [f"Wrote {path}. It needs only torch, and its inputs are seeded and synthetic."]
    data = path.with_suffix(".bin")
    names = ", ".join(operand.name for operand in script.used_operands(case))
    return [
        f"Wrote {path} and {data} ({data.stat().st_size:,} bytes).",
        f"{data.name} holds your real tensors ({names}). Share it only if they may be public.",
    ]


def _caveats(case: Case) -> list[str]:
    if case.emulated:
        return ["This is emulation: the script rounds the operands itself, so it shows no PyTorch bug."]
    if case.blames_tf32 and case.info.settings.get("tf32") == "on":
        return ["TF32 is a documented setting of PyTorch, not a bug."]
    if case.op.overlap:
        return ["PyTorch does not define a write over the op's own source: clone the source first."]
    if case.op.overflow:
        return ["If the true result does not fit the dtype, this is no PyTorch bug: use a wider dtype."]
    return []


def _save(case: Case, draw: Draw | None, folder: Path) -> Path:
    return _write(folder, script.render(case, draw), None if draw else script.data(case))


def _write(folder: Path, text: str, data: bytes | None) -> Path:
    """Write repro.py, or repro-2.py and so on where that name or its .bin is taken."""
    names = (folder / f"repro{f'-{n}' if n > 1 else ''}.py" for n in itertools.count(1))
    path = next(p for p in names if not os.path.lexists(p) and not os.path.lexists(p.with_suffix(".bin")))
    files = {} if data is None else {path.with_suffix(".bin"): data}
    files[path] = text.encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with name.open("xb") as file:
                file.write(content)
    except OSError as error:
        raise write_failure(path, error) from None
    return path
