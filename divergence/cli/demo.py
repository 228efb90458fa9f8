"""`divergence demo`: a real diagnosis of the built-in model."""

from __future__ import annotations

from pathlib import Path

from divergence import commands
from divergence.cli import output, streams
from divergence.errors import DivergenceError
from divergence.sides.opening import devices as present
from divergence.spec import Job, Source, parse_pair
from divergence.trace.files import unused_name

MODEL = "divergence.demo:build"
_STEM = "divergence-demo"


def diagnose() -> None:
    """Compare the two sides, show the answer, and write the result and its HTML report."""
    device = "cuda" if any(side.spec.startswith("cuda") for side in present()) else "cpu"
    devices = f"cpu,{device}+dtype=float16"
    streams.say(
        f"Comparing a small built-in transformer in float32 on cpu and in float16 on {device}.\n"
        "Its layers all differ by rounding. One of them also ruins the output, with no NaN."
    )
    reports = output.Reports(html=str(unused_name(_STEM, ".html")))
    reports.check()
    command = f"divergence compare {MODEL} --devices {devices}"
    with output.working() as progress:
        request = commands.Request(Path(f"{_STEM}.h5"), True, command, progress=progress)
        result = commands.compare_sides(request, Source(MODEL), Job(), parse_pair(devices))
    reports.deliver(result)
    if not any(finding.confirmed for finding in result.findings):
        raise DivergenceError(
            f"The demo ended with no confirmed cause. Please report this, with {reports.html} attached."
        )
