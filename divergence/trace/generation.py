"""What a language model's generation leaves behind, and where two of them part. Part of the file format."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Choice:
    """One row at one step. The scores are the logits after the model's own penalties."""

    token: int  # what this side picked, even if it was then given another
    best: tuple[int, ...]  # the tokens with the highest scores, the highest first
    scores: tuple[float, ...]
    sketch: str  # of all the scores, less their mean
    checksum: str

    def score(self, token: int) -> float | None:
        return self.scores[self.best.index(token)] if token in self.best else None


@dataclass
class Generation:
    rows: list[list[Choice]] = field(default_factory=list)  # each as far as its end token
    prompt: str = ""  # a checksum
    arguments: list[str] = field(default_factory=list)  # the prompt's tensors, among step 0's batch
    options: dict[str, str] = field(default_factory=dict)  # those that change the scores or the ending
    left_out: list[str] = field(default_factory=list)  # options for speed that were turned off
    words: dict[str, str] = field(default_factory=dict)  # the text of each token that was picked, by id
    calls: list[tuple[int, int]] = field(default_factory=list)  # in a script: each step's recorded call
    returned: str = ""  # in a script: a checksum of the tokens that `generate` gave it
    search: dict[str, str] = field(default_factory=dict)  # the options that choose among the scored tokens

    @property
    def tokens(self) -> list[list[int]]:
        return [[choice.token for choice in row] for row in self.rows]

    @property
    def steps(self) -> int:
        return max(map(len, self.rows), default=0)


@dataclass(frozen=True)
class Parting:
    """Where one row's tokens first differ. It holds no more of the text than the two candidates."""

    row: int
    compared: int  # how many tokens
    generation: int = 0  # which of a script's
    first_difference: int | None = None
    tokens: tuple[int, int] | None = None
    texts: tuple[str, str] | None = None
    margins: tuple[float | None, float | None] = (None, None)  # by which each side prefers its own
    error: float | None = None  # of the logits there; with no difference, the largest at any step
    is_tie: bool = False
