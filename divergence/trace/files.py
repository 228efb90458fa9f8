"""Output files appear whole or not at all, and never in place of an input."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from divergence import cleanup
from divergence.errors import DivergenceError


def check_writable(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    for source in map(os.path.expanduser, filter(None, inputs)):
        if os.path.realpath(source) == os.path.realpath(path) or _is_part_of(path, source):
            raise DivergenceError(f"{path} is also an input or another output. Choose another output name.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise DivergenceError(f"{path} is not a regular file. Name a file to write.")
    if not os.path.isdir(path.parent):
        raise DivergenceError(f"The folder {path.parent} does not exist. Create it, or write elsewhere.")
    probe = partial_name(path)  # on Windows, os.access calls every folder writable
    try:
        probe.touch()
        probe.unlink()
    except PermissionError:
        raise DivergenceError(f"The folder {path.parent} is not writable. Write elsewhere.") from None
    except OSError as error:
        raise write_failure(path, error) from None


def _is_part_of(path: Path, source: str | Path) -> bool:
    """Whether `path` is a file that a Hugging Face folder may be read from."""
    return (
        os.path.isfile(os.path.join(source, "config.json"))
        and os.path.realpath(path.parent) == os.path.realpath(source)
        and os.path.exists(path)
        and path.suffix not in (".h5", ".html", ".md")
    )


def unused_name(stem: str, suffix: str) -> Path:
    """The first of stem.h5, stem-2.h5, ... that does not exist."""
    names = (Path(f"{stem}{f'-{n}' if n > 1 else ''}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def write_failure(path: Path | str, error: Exception) -> DivergenceError:
    code = getattr(error, "errno", None)
    reason = os.strerror(code) if code else str(error).splitlines()[0][:200]
    remedy = "Free some space, or write elsewhere."
    if isinstance(error, PermissionError):  # as Windows says of a file that is open
        remedy = "Close any program that has it open, or write elsewhere."
    elif isinstance(error, BrokenPipeError):
        remedy = "The program that was reading it has ended."
    return DivergenceError(f"Could not write {path}: {reason}. {remedy}")


def partial_name(path: Path) -> Path:
    """A hidden name beside `path`. A file that still has it when this process ends is deleted."""
    partial = path.with_name(f".{path.name[:100]}.{os.getpid()}-{os.urandom(4).hex()}.partial")
    cleanup.remove_at_end(partial)
    return partial


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary name that becomes `path` if the block succeeds."""
    partial = partial_name(path)
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def rank_name(path: Path, rank: int) -> Path:
    """Where one rank of a distributed run writes: a.h5 becomes a.rank0.h5."""
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def launch_name(path: Path, rank: int) -> Path:
    """The name by which all ranks' files are known, from that of one."""
    return path.with_name("".join(path.name.rsplit(f".rank{rank}", 1)))
