"""The commands. Each one reads its options, calls one function and delivers the answer."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from divergence import __version__
from divergence.cli import options, output, streams
from divergence.cli.options import (
    JobOptions,
    ModelOptions,
    OtherOptions,
    Output,
    ReportOptions,
    VerdictOptions,
    grouped,
)
from divergence.errors import DivergenceError
from divergence.spec import SideSpec, Watchlist, parse_pair

if TYPE_CHECKING:
    from divergence.commands import Request
    from divergence.trace.result import Result

_HELP = """Find the first layer where two runs of a PyTorch, Keras or PyTensor model differ.

\b
Devices or settings           compare model.pt --devices cpu,cuda
Machines                      record there, then compare --against here
Eager and compiled            compare model.pt --devices cpu,cpu+compile=on
Exported, quantised, ported   compare model.pt model.onnx
Another runtime's tensors     compare model.pt --against dump.npz
Generated tokens              compare owner/model --text Hi --generate 64
Your own scripts              run each, then diff
One process and many ranks    torchrun ... -m divergence run, then diff
One run and the next          repeat model.pt
A device, with no model       check --device cuda

Exit status: 0 the sides agree, 1 they diverge, 2 they could not be compared.
"""
app = typer.Typer(
    cls=options.CommandGroup,
    help=_HELP,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_SIDE = "A device with optional settings, as in cuda:0+tf32=off."
Device = Annotated[str, typer.Option("--device", metavar="SIDE", help=_SIDE)]
Stored = Annotated[Path, typer.Argument(metavar="RESULT.h5", help="What compare, diff or repeat wrote.")]


class Finished(BaseException):
    """Carries a command's exit status past typer, whose own failures all become 2."""

    def __init__(self, status: int) -> None:
        self.status = status


def _version(wanted: bool) -> None:
    if wanted:
        print(f"divergence {__version__}")
        raise Finished(0)


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _request(
    context: typer.Context,
    path: Path | None,
    default: str,
    progress: Callable[[str], None],
    verdict: VerdictOptions,
    pairs: list[str] | None = None,
) -> "Request":
    from divergence.commands import Request

    allow = tuple(cause for given in verdict.allow or () for cause in given.split(","))
    models = [model for name in ("model", "other") if (model := context.params.get(name))]
    # The script's own arguments may hold secrets, so the stored command stops at its name.
    hidden = len(context.params.get("script", ())[1:])
    shown = [*context.obj[:-hidden], "..."] if hidden else context.obj
    return Request(
        path or Path(default),
        path is None,
        output.command_line(shown, models),
        allow,
        verdict.tolerance(),
        progress,
        tuple(pairs or ()),
        words=tuple(context.obj),
    )


def _answer(result: "Result", reports: ReportOptions) -> NoReturn:
    reports.deliver(result)
    raise Finished(0 if result.verdict == "recorded" else result.exit_status)


@app.command(cls=options.Command)
@grouped
def compare(
    context: typer.Context,
    given: ModelOptions,
    second: OtherOptions,
    job: JobOptions,
    verdict: VerdictOptions,
    reports: ReportOptions,
    devices: Annotated[
        str | None,
        typer.Option(metavar="A,B", help=f"Two sides: cpu,cuda, or cpu,cpu for two models. {_SIDE}"),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="TRACE.h5|DUMP",
            help="Compare with a trace from another machine, or with the tensors that another runtime saved.",
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="SIDE", help="This machine's side for --against; cpu by default.")
    ] = None,
    pairs: options.Pairs = None,
    path: Output = None,
    light: options.LightResult = False,
    imports: options.Imports = None,
) -> None:
    """Run a model on two sides, or two models, and name the first layer that diverges."""
    from divergence import commands

    if devices if against else device:
        raise DivergenceError("Give either --devices A,B, or --against TRACE.h5 with --device B.")
    source, work = given.source(), job.job(steps_from_trace=against is not None)
    if (other := second.source(source)) and against:
        raise DivergenceError("The trace is one side, so name only one model.")
    reports.check(path, against, *commands.files_of(source, work), *commands.files_of(other or source, work))
    with output.working() as progress:
        request = replace(_request(context, path, "divergence.h5", progress, verdict, pairs), light=light)
        if other:
            result = commands.compare_models(request, (source, other), work, parse_pair(devices or "cpu,cpu"))
        elif against:
            result = commands.compare_against(request, source, work, SideSpec.parse(device or "cpu"), against)
        else:
            result = commands.compare_sides(request, source, work, parse_pair(devices or "cpu,cuda"))
    _answer(result, reports)


@app.command(cls=options.Command)
@grouped
def record(
    context: typer.Context,
    given: ModelOptions,
    job: JobOptions,
    reports: ReportOptions,
    device: Device = "cpu",
    path: Output = None,
    light: options.Light = False,
    full_step: options.FullStep = None,
    imports: options.Imports = None,
) -> None:
    """Write one side's trace, to compare on another machine."""
    from divergence import commands

    source, work = given.source(), job.job()
    reports.check(path, *commands.files_of(source, work))
    with output.working() as progress:
        request = _request(context, path, "trace.h5", progress, VerdictOptions())
        result = commands.record_side(request, source, work, SideSpec.parse(device), light, full_step or 0)
    _answer(result, reports)


@app.command(cls=options.Command)
@grouped
def diff(
    context: typer.Context,
    a: Annotated[
        Path,
        typer.Argument(metavar="A.h5", help="The first trace. For ranks, a.h5 means a.rank0.h5 and so on."),
    ],
    b: Annotated[Path, typer.Argument(metavar="B.h5", help="The second trace.")],
    verdict: VerdictOptions,
    reports: ReportOptions,
    pairs: options.Pairs = None,
    path: Output = None,
) -> None:
    """Compare two traces, of one process or of many ranks. It needs neither the model nor torch."""
    from divergence import commands

    reports.check(path, a, b)
    with output.working() as progress:
        result = commands.diff_traces(
            _request(context, path, "divergence.h5", progress, verdict, pairs), a, b
        )
    _answer(result, reports)


@app.command(
    cls=options.Command, context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True}
)
def run(
    context: typer.Context,
    script: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python file or notebook, or a module after -m."),
    ],
    as_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    module: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The class or submodule to record; by default every model."),
    ] = None,
    step: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="The first step to record: an optimizer step, or with no optimizer a call.",
        ),
    ] = 0,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="How many steps; by default up to 32 calls or 4 optimizer steps."
        ),
    ] = None,
    full_step: options.FullStep = None,
    layers: options.Layers = None,
    depth: options.Depth = None,
    path: Output = None,
    light: options.Light = False,
) -> None:
    """Record your own unchanged script, also under torchrun: its data, loading, mode and loss."""
    from rich.console import Console

    from divergence import commands
    from divergence.report import terminal

    if script[0].startswith("-"):
        raise DivergenceError(f"run has no option {script[0]}. See: divergence run --help")
    wanted = Watchlist(module, step, steps, full_step, tuple(layers or ()), depth)
    request = _request(context, path, "trace.h5", lambda _: None, VerdictOptions())
    status, collector = commands.run_script(request, script, as_module, wanted, light)
    if collector.obstacle:
        streams.fail(f"Nothing was recorded of {collector.obstacle}.")
        raise Finished(status or 2)
    if collector.result is None and status:
        streams.fail("Nothing was recorded: the script failed first. Its own error is above.")
        raise Finished(status)
    if (result := collector.result) is None:
        what = f"a module named {module}" if module else "a Keras model or a torch module with parameters"
        options = [name for name, value in (("--module", module), ("--step", step)) if value]
        when = f" in step {step} or later" if step else ""
        check = f"Check {' and '.join(options)}. " if options else ""
        streams.fail(
            f"Nothing was recorded: the script did not call {what}{when}. {check}"
            "For several processes, use: torchrun --nproc-per-node N -m divergence run -o a.h5 script.py"
        )
        raise Finished(2)
    terminal.show(Console(stderr=True), result)
    raise Finished(status)


@app.command(cls=options.Command)
@grouped
def repeat(
    context: typer.Context,
    given: ModelOptions,
    job: JobOptions,
    reports: ReportOptions,
    device: Device = "cpu",
    runs: Annotated[
        int, typer.Option(metavar="N", help="How many runs; half of them get a fresh process.")
    ] = 6,
    allow: options.Allow = None,
    path: Output = None,
    imports: options.Imports = None,
) -> None:
    """Run one side several times and name every op that changes."""
    from divergence import commands

    source, work = given.source(), job.job()
    reports.check(path, *commands.files_of(source, work))
    with output.working() as progress:
        request = _request(context, path, "divergence.h5", progress, VerdictOptions(allow))
        result = commands.repeat_side(request, source, work, SideSpec.parse(device), runs)
    _answer(result, reports)


@app.command(cls=options.Command)
@grouped
def check(
    context: typer.Context,
    reports: ReportOptions,
    device: Annotated[str, typer.Option("--device", metavar="SIDE", help=_SIDE)],
    allow: options.Allow = None,
    path: Output = None,
    imports: options.Imports = None,
) -> None:
    """Test a device on a built-in catalogue of ops, against the CPU. It needs no model."""
    from divergence import commands

    reports.check(path)
    with output.working() as progress:
        request = _request(context, path, "divergence.h5", progress, VerdictOptions(allow))
        result = commands.check_side(request, SideSpec.parse(device))
    _answer(result, reports)


@app.command(cls=options.Command)
@grouped
def report(stored: Stored, reports: ReportOptions) -> None:
    """Make any report again from a stored result. It needs no torch."""
    from divergence.trace.reader import Trace

    reports.check(stored)
    with Trace(stored) as trace:
        result = trace.result()
    _answer(result, reports)


@app.command(cls=options.Command)
def repro(
    stored: Stored,
    folder: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where to write; no file is replaced.")
    ] = Path("repro"),
    finding: Annotated[
        int | None, typer.Option(metavar="N", help="Which finding, from 1; by default the first real fault.")
    ] = None,
    with_data: Annotated[
        bool, typer.Option("--with-data", help="Include the op's real tensors if synthetic ones will not do.")
    ] = False,
    imports: options.Imports = None,
) -> None:
    """Write a short script for the guilty op that needs only torch, and run it.

    Exit status: 0 it reproduces, 1 it was not shown to, 2 no script can be made.
    """
    from divergence.repro import write

    with output.working() as progress:
        outcome = write(stored, folder, finding, with_data, progress)
    print("\n".join(outcome.lines))
    raise Finished(0 if outcome.reproduced else 1)


@app.command(cls=options.Command)
def demo() -> None:
    """Diagnose a built-in model and write an HTML report. It needs no GPU and no download."""
    from divergence.cli.demo import diagnose

    diagnose()
    raise Finished(0)


@app.command(cls=options.Command)
def devices(imports: options.Imports = None) -> None:
    """List this machine's devices and their numeric settings."""
    from rich.console import Console

    from divergence.report import terminal
    from divergence.sides import opening

    terminal.show_devices(Console(), opening.devices())
    raise Finished(0)
