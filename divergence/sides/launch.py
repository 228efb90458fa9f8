"""What torchrun tells each process that it starts."""

from __future__ import annotations

import hashlib
import os


def rank_and_size() -> tuple[int, int]:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)


def job_digest() -> str:
    """Equal on the ranks of one launch. Two launches may share it too, if their id was given by hand."""
    words = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")]
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]
