"""The traces of one launch: a file for each rank, or the one file of a single process."""

from __future__ import annotations

import glob
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from divergence.errors import DivergenceError
from divergence.sides.resource_limits import allow_open_files
from divergence.sides.stored import StoredSide
from divergence.terms import SCRIPT_END, rank_list
from divergence.trace.files import rank_name
from divergence.trace.reader import Trace
from divergence.trace.schema import Unchecked
from divergence.trace.writer import Writer


@dataclass
class Launch:
    path: Path
    size: int
    ranks: dict[int, StoredSide]  # those that left a trace

    @property
    def first(self) -> StoredSide:
        return self.ranks[min(self.ranks)]

    @property
    def is_complete(self) -> bool:
        return len(self.ranks) == self.size

    @property
    def failed(self) -> list[int]:
        """The ranks whose script raised, or whose process died."""
        gaps = {rank: side.trace.header.gaps for rank, side in self.ranks.items()}
        return [rank for rank in gaps if any(gap.what == SCRIPT_END for gap in gaps[rank])]

    def gaps(self, side: int) -> list[Unchecked]:
        """What its traces lack."""
        ranks_with: dict[Unchecked, list[int]] = {}
        for rank, stored in self.ranks.items():
            for gap in stored.trace.header.gaps:
                ranks_with.setdefault(gap, []).append(rank)
        found = [
            replace(gap, what=f"{rank_list(ranks)} of side {side}", reason=f"{gap.what}: {gap.reason}")
            if self.size > 1 and (len(ranks) < self.size or gap.essential)
            else gap
            for gap, ranks in ranks_with.items()
        ]
        if missing := [rank for rank in range(self.size) if rank not in self.ranks]:
            reason = (
                f"there is no {rank_name(self.path, missing[0])}; copy each rank's file into one folder, "
                "or record again if a rank died"
            )
            found.append(Unchecked(f"{rank_list(missing)} of side {side}", reason, essential=True))
        return found


def open_launch(stack: ExitStack, path: Path, writer: Writer) -> Launch:
    """The trace at `path`, or those of the ranks that were told to write there."""
    files = _rank_files(path)
    if not files:
        return Launch(path, 1, {0: StoredSide(stack.enter_context(Trace(path)), writer)})
    if path.exists():
        raise DivergenceError(
            f"Both {path} and {files[min(files)]} exist, and they are from different runs. "
            "Move the older one away."
        )
    allow_open_files(len(files))
    ranks: dict[int, StoredSide] = {}
    for rank, file in sorted(files.items()):
        first = next(iter(ranks.values()), None)
        if first and rank >= first.trace.header.world_size:
            break  # left by an earlier launch with more ranks
        ranks[rank] = side = StoredSide(stack.enter_context(Trace(file)), writer)
        if side.trace.header.rank != rank:
            raise DivergenceError(
                f"{file} is the trace of rank {side.trace.header.rank}. Give each file its own name back."
            )
        if first and _are_from_two_launches(first, side):
            raise DivergenceError(
                f"{first.trace.path} and {file} are from different launches. "
                "Copy every rank's file from one launch, or record again."
            )
    return Launch(path, ranks[min(ranks)].trace.header.world_size, ranks)


def _rank_files(path: Path) -> dict[int, Path]:
    name = re.compile(rf"{re.escape(path.stem)}\.rank(0|[1-9][0-9]*){re.escape(path.suffix)}")
    files = path.parent.glob(f"{glob.escape(path.stem)}.rank*")
    return {int(match[1]): file for file in files if (match := name.fullmatch(file.name))}


def _are_from_two_launches(a: StoredSide, b: StoredSide) -> bool:
    """The random word decides. A rank may lack it, as one does that never joined a process group."""
    if a.trace.header.world_size != b.trace.header.world_size:
        return True
    if a.info.launch and b.info.launch:
        return a.info.launch != b.info.launch
    return a.trace.header.job != b.trace.header.job
