"""Each command as one function from plain values to a `Result`. The command line and the API share these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from divergence import cleanup
from divergence.errors import DivergenceError
from divergence.report.privacy.command_lines import words_of
from divergence.report.privacy.scrubber import Scrubber
from divergence.report.privacy.storing import ScrubbingWriter, for_storing
from divergence.sides import dumps, observed
from divergence.sides.launch import rank_and_size
from divergence.sides.loading.formats import FileFormat, identify
from divergence.sides.opening import Runners
from divergence.sides.stored import StoredSide
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec, Source, Tolerance, Watchlist
from divergence.terms import CAUSES
from divergence.trace.files import check_writable, rank_name
from divergence.trace.reader import Trace
from divergence.trace.result import Result
from divergence.workloads import against, check, compare, diff, dump, observe, record, repeat, two_models
from divergence.workloads.context import Context


@dataclass(frozen=True)
class Request:
    """What all commands are told. With no `output`, nothing is left on disk."""

    output: Path | None = None
    default_name: bool = False  # number the name rather than replace a file
    command_line: str = ""
    allow: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    progress: Callable[[str], None] = field(default=lambda _: None)
    pairs: tuple[str, ...] = ()
    light: bool = False  # keep only the findings' tensors
    words: tuple[str, ...] = ()  # the command as it was given, whose secrets and folders must not be stored

    @contextmanager
    def context(self, *inputs: str | Path | None) -> Iterator[Context]:
        if unknown := set(self.allow) - set(CAUSES):
            raise DivergenceError(f"There is no cause {min(unknown)!r} to allow. Use: {', '.join(CAUSES)}.")
        with ExitStack() as stack:
            path = self.output or stack.enter_context(cleanup.temporary_folder()) / "result.h5"
            if not (self.default_name and path.exists()):
                check_writable(path, inputs)
            writer = stack.enter_context(ScrubbingWriter(self.words, path, self.default_name, self.light))
            yield Context(writer, self.command_line, self.allow, self.tolerance, self.progress, self.pairs)

    def done(self, result: Result) -> Result:
        result = for_storing(result, Scrubber(self.words))
        return result if self.output else replace(result, path=None)


def files_of(model: Source | Live, job: Job) -> list[str | None]:
    """Every file that the command reads, so that no output replaces one."""
    named = (
        [model.model, model.code, model.input, *model.image, *model.audio]
        if isinstance(model, Source)
        else []
    )
    named += [job.training.targets, job.training.batches, job.training.loss] if job.training else []
    return [*named, *(name.rpartition(":")[0] for name in named if name)]


def compare_sides(
    request: Request, model: Source | Live, job: Job, sides: tuple[SideSpec, SideSpec]
) -> Result:
    if request.pairs:
        raise DivergenceError("--pair lines up two models. Name the second after the first, or drop it.")
    with (
        request.context(*files_of(model, job)) as context,
        Runners(model, job, context.writer, _needs_batch(job)) as opened,
    ):
        return request.done(compare.compare(context, opened, sides))


def compare_models(
    request: Request, models: tuple[Source | Live, Source | Live], job: Job, sides: tuple[SideSpec, SideSpec]
) -> Result:
    models = models[0], _with_shared_code(*models)
    if isinstance(models[0], Source) and isinstance(models[1], Source):
        models = replace(models[0], other=models[1]), models[1]
    with (
        request.context(*files_of(models[0], job), *files_of(models[1], job)) as context,
        Runners(models[0], job, context.writer) as first,
        Runners(models[1], job, context.writer, need_batch=False) as second,
    ):
        return request.done(two_models.compare(context, (first, second), sides))


def compare_against(request: Request, model: Source | Live, job: Job, side: SideSpec, path: Path) -> Result:
    own_batch = model.gives_batch if isinstance(model, Source) else model.batch is not None
    if dumps.is_dump(path):
        job = replace(job, backward=False)
        with (
            request.context(*dumps.files_of(path), *files_of(model, job)) as context,
            Runners(model, job, context.writer, own_batch) as opened,
        ):
            return request.done(dump.compare(context, opened, side, path, own_batch))
    request = _with_words_of_traces(request, path)
    with request.context(path, *files_of(model, job)) as context, Trace(path) as trace:
        stored = StoredSide(trace, context.writer)
        with Runners(model, against.job_of(stored, job), context.writer, own_batch) as opened:
            return request.done(against.against(context, opened, side, stored, own_batch))


def record_side(
    request: Request, model: Source | Live, job: Job, side: SideSpec, light: bool, full_step: int
) -> Result:
    with (
        request.context(*files_of(model, job)) as context,
        Runners(model, job, context.writer, _needs_batch(job)) as opened,
    ):
        return request.done(record.record(context, opened, side, light, full_step))


def diff_traces(request: Request, a: Path, b: Path) -> Result:
    request = _with_words_of_traces(request, a, b)
    with request.context(a, b) as context:
        return request.done(diff.diff(context, (a, b)))


def repeat_side(request: Request, model: Source | Live, job: Job, side: SideSpec, runs: int) -> Result:
    if runs < 2:
        raise DivergenceError("One run cannot differ from anything. Give --runs 2 or more.")
    job = replace(job, share_draws=False)
    with (
        request.context(*files_of(model, job)) as context,
        Runners(model, job, context.writer, _needs_batch(job)) as opened,
    ):
        return request.done(repeat.repeat(context, opened, side, runs))


def check_side(request: Request, side: SideSpec) -> Result:
    with request.context() as context:
        return request.done(check.check(context, side))


def run_script(
    request: Request, words: list[str], as_module: bool, wanted: Watchlist, light: bool
) -> tuple[int, observe.Collector]:
    """Gives the script's exit status, and what was recorded."""
    if not as_module and not Path(words[0]).is_file():
        raise DivergenceError(
            f"There is no script {words[0]}. Name a Python file or notebook, or a module with -m."
        )
    with _of_this_rank(request).context(*words) as context:
        collector = observe.Collector(context, wanted, light)
        status = observed.run_script(words, as_module, wanted, context.writer, collector)
        return status, collector


@contextmanager
def record_block(
    request: Request, model: object, wanted: Watchlist, light: bool
) -> Iterator[observe.Collector]:
    with _of_this_rank(request).context() as context:
        collector = observe.Collector(context, wanted, light)
        with observed.run_block(model, wanted, context.writer, collector):
            yield collector


def _with_words_of_traces(request: Request, *paths: Path) -> Request:
    """A trace of an earlier release has its secrets in its command, and may repeat them in its messages."""
    words = list(request.words)
    for path in filter(Path.is_file, paths):
        with Trace(path) as trace:
            words += words_of(trace.header.command_line)
    return replace(request, words=tuple(words))


def _with_shared_code(first: Source | Live, second: Source | Live) -> Source | Live:
    """A second checkpoint, saved like the first, needs the same code unless it is given its own."""
    if not (isinstance(first, Source) and isinstance(second, Source) and first.code) or second.code:
        return second
    paths = [Path(each.model).expanduser() for each in (first, second)]
    if not all(path.is_file() for path in paths) or identify(paths[1]) in (
        FileFormat.ONNX,
        FileFormat.TORCHSCRIPT,
        FileFormat.EXPORTED,
    ):
        return second
    return replace(
        second,
        code=first.code,
        arguments=second.arguments or first.arguments,
        method=second.method or first.method,
    )


def _of_this_rank(request: Request) -> Request:
    rank, size = rank_and_size()
    return (
        replace(request, output=rank_name(request.output, rank)) if request.output and size > 1 else request
    )


def _needs_batch(job: Job) -> bool:
    return not (job.training and job.training.batches)
