"""Makes a seeded batch: of the user's shape, or of one that the model's layers suggest and accept."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from divergence.errors import DivergenceError, summary
from divergence.sides.torch import trees
from divergence.sides.torch.capture import draws
from divergence.sides.torch.language import library
from divergence.sides.torch.loaders import huggingface
from divergence.sides.torch.loaders.graphs import GraphAnatomy
from divergence.sides.torch.loaders.probe import Probe, float_dtypes, is_lazy, signature_of
from divergence.sides.torch.subject import Subject
from divergence.sides.torch.trees import Batch

Shape = tuple[int, ...]
_ROWS, _LENGTHS, _MOST_HINTS = 4, (16, 8, 32, 64, 128), 8
# For 1, 2 and 3 spatial dimensions: the sizes to try first, and the largest to try at all.
_SIZES = {
    1: ((128, 64, 32, 100, 256, 512, 1000, 1024, 16000), 1 << 18),
    2: ((64, 32, 28, 224, 16, 8, 48, 96, 128, 256, 227, 299, 384), 1024),
    3: ((16, 32, 8, 64), 128),
}


@dataclass(frozen=True)
class _Hint:
    """What one layer would take, if it were the first."""

    kind: str  # ids, features, sequence or grid
    size: int  # of the vocabulary, the features or the channels
    dimensions: int = 0

    def shape(self, length: int) -> Shape:
        """Of a batch whose sequences, or the sides of whose pictures, have this length."""
        if self.kind == "grid":
            return 2 if length**self.dimensions > 10_000 else _ROWS, self.size, *[length] * self.dimensions
        return (_ROWS, length) if self.kind == "ids" else (_ROWS, length, self.size)


def _hints(subject: Subject) -> list[_Hint]:
    """By class names and weight shapes, which a saved graph keeps too."""
    hints = []
    for name, layer in subject.layers.items():
        kinds = " ".join(kind.__name__ for kind in type(layer).__mro__)
        for cell in subject.own_cells[name]:
            shape = () if torch.nn.parameter.is_lazy(cell.get()) else tuple(cell.get().shape)
            if cell.path in ("weight_ih_l0", "in_proj_weight"):
                hints.append(_Hint("sequence", shape[1]))
            elif not re.search("weight|kernel|original|^constant_|^[wW]", cell.path) or "_hh" in cell.path:
                continue
            elif len(shape) == 2:
                hints.append(_Hint("ids", shape[0]) if "Embedding" in kinds else _Hint("features", shape[1]))
                if cell.path.startswith("constant_"):  # a frozen graph does not say what a weight is for
                    hints.append(_Hint("ids", shape[0]))
            elif 3 <= len(shape) <= 5:
                channels = getattr(layer, "in_channels", shape[0 if "Transpose" in kinds else 1])
                hints.append(_Hint("grid", channels, len(shape) - 2))
    # A word table that is too small for the ids fails loudly, whereas one that is too large goes untested.
    tables = iter(sorted((hint for hint in hints if hint.kind == "ids"), key=lambda hint: -hint.size))
    return list(dict.fromkeys(next(tables) if hint.kind == "ids" else hint for hint in hints))


class _Search:
    def __init__(self, subject: Subject) -> None:
        self._probe = Probe(subject)
        self._dtype = next(iter(float_dtypes(subject)), torch.float32)
        parameters = signature_of(subject).parameters.values()
        self._others = [
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ][1:]
        self.first_failure: tuple[Batch, Exception] | None = None
        self.doubtful: Batch | None = None  # the first that ran, but lost its rows on the way

    def _tensor(self, position: int, shape: Shape, hint: _Hint) -> torch.Tensor:
        if hint.kind == "ids":
            return draws.integers(f"batch/{position}", shape, 0, hint.size)
        return draws.normal(f"batch/{position}", shape).to(self._dtype)

    def _choices(self, position: int, name: str, shape: Shape, hint: _Hint) -> list[Any]:
        """Values for a further argument, going by its name."""
        if "mask" in name:
            keep = torch.full(shape[:2], "pad" not in name)
            square = torch.zeros(shape[1:2] * 2, dtype=self._dtype)
            return [keep, keep[:, None, None], keep.to(self._dtype), square]
        if re.search(r"len(gth)?s?$", name):
            return [torch.full(shape[:1], shape[min(1, len(shape) - 1)])]
        if re.fullmatch(r"t|times?(teps?)?", name):
            steps = draws.integers(f"batch/{position}", shape[:1], 0, 10)
            return [steps, steps.to(self._dtype)]
        if re.fullmatch(r"h(x|0|idden)?|states?", name):
            return [None, self._tensor(position, shape, hint)]
        if re.search("type|segment", name):
            return [torch.zeros(shape[:2], dtype=torch.int64)]
        return [self._tensor(position, shape, hint)]

    def batches(self, shape: Shape, hint: _Hint) -> Iterator[Batch]:
        choices = [self._choices(i, name, shape, hint) for i, name in enumerate(self._others, 1)]
        for others in itertools.islice(itertools.product(*choices), 8):
            yield (self._tensor(0, shape, hint), *others), {}

    def attempt(self, batches: Iterator[Batch], rows: int | None = None) -> Batch | int:
        """A batch that runs; else 1 if the last was too large, -1 if too small, 0 if nothing shows which."""
        direction = 0
        for batch in batches:
            result = self._probe.run(batch)
            if isinstance(result, Exception):
                self.first_failure = self.first_failure or (batch, result)
                direction = _direction(str(result), rows or 1)
            elif rows is None or not result or not result[0] or rows in result[0]:
                return batch
            else:  # as when view(-1, 400) takes a picture of the wrong size
                self.doubtful = self.doubtful or batch
                direction = 1 if result[0][0] > rows else -1
        return direction

    def for_hint(self, hint: _Hint) -> Batch | None:
        if hint.kind == "grid":
            return self._sized(hint)
        if hint.kind == "ids":
            return self._sized(hint) or self._first_of([(_ROWS,)], hint)
        sequence = hint.shape(_LENGTHS[0])
        if hint.kind == "sequence":
            return self._first_of([sequence], hint) or self._sized(hint)
        sides = ((channels, math.isqrt(hint.size // channels)) for channels in (1, 3))
        pictures = [(_ROWS, c, side, side) for c, side in sides if c * side * side == hint.size]
        return self._first_of([(_ROWS, hint.size), sequence, *pictures], hint)

    def _first_of(self, shapes: list[Any], hint: _Hint) -> Batch | None:
        found = (self.attempt(self.batches(shape, hint)) for shape in shapes)
        return next((batch for batch in found if not isinstance(batch, int)), None)

    def _sized(self, hint: _Hint) -> Batch | None:
        """Try the usual lengths or picture sizes, then bisect by what the errors say."""
        usual, most = _SIZES[hint.dimensions] if hint.kind == "grid" else (_LENGTHS, 4096)
        low, high, tried, informed = 0, most + 1, set(), False
        while high - low > 1:
            size = next((s for s in usual if low < s < high and s not in tried), None)
            if size is None and not informed:
                return None
            size = size or min((low + high) // 2, max(2 * low, 8))
            shape = hint.shape(size)
            result = self.attempt(self.batches(shape, hint), shape[0] if hint.kind == "grid" else None)
            if not isinstance(result, int):
                return result
            if result == 0 and size not in usual:
                return None
            tried.add(size)
            informed = informed or result != 0
            low, high = size if result < 0 else low, size if result > 0 else high
        return None


def _direction(message: str, rows: int) -> int:
    """Whether torch's complaint is about too many values (1) or too few (-1)."""
    if product := re.search(r"cannot be multiplied \(\d+x(\d+) and (\d+)x", message):
        return 1 if int(product[1]) > int(product[2]) else -1
    if view := re.search(r"shape '\[([-\d, ]+)\]' is invalid for input of size (\d+)", message):
        wanted = math.prod(rows if size == -1 else size for size in map(int, view[1].split(",")))
        return 1 if int(view[2]) > wanted else -1
    return -1 if re.search("too small|can't be greater than actual input", message) else 0


def _like_traced(subject: Subject, traced: tuple[Any, ...]) -> Iterator[Batch]:
    names = list(signature_of(subject).parameters)

    def fill(vocabulary: int, path: str, like: torch.Tensor) -> torch.Tensor:
        name = path + names[int(path.partition(".")[0])]
        if like.dtype == torch.bool or "mask" in name:
            return torch.full(like.shape, "pad" not in name).to(like.dtype)
        if like.is_floating_point() or like.is_complex():
            return draws.normal(f"batch/{path}", like.shape).to(like.dtype)
        return draws.integers(f"batch/{path}", like.shape, 0, vocabulary).to(like.dtype)

    for vocabulary in [*(hint.size for hint in _hints(subject) if hint.kind == "ids"), 2][:_MOST_HINTS]:
        yield trees.map_batch((traced, {}), functools.partial(fill, vocabulary))


def _declared(subject: Subject, shape: Shape | None) -> Iterator[Batch]:
    is_adapted = "peft_config" in dir(subject.model) and library.inside(subject.model) is not None
    if library.is_model(subject.model) or is_adapted:
        yield from huggingface.proposals(library.inside(subject.model), shape)
    elif isinstance(subject.anatomy, GraphAnatomy) and subject.anatomy.traced and not shape:
        yield from _like_traced(subject, subject.anatomy.traced)


def of_shape(subject: Subject, shape: Shape) -> Batch:
    """Ids or floats, whichever runs. If neither does, the comparison itself will say where and why."""
    if declared := next(_declared(subject, shape), None):
        return declared
    search, hints = _Search(subject), _hints(subject)
    kinds = [hint for hint in hints if hint.kind == "ids"][:_MOST_HINTS]
    kinds.insert(len(kinds) if hints and hints[0].kind == "ids" else 0, _Hint("features", shape[-1]))
    batches = [batch for hint in kinds for batch in search.batches(shape, hint)]
    found = search.attempt(iter(batches)) if len(batches) > 1 and not is_lazy(subject.model) else 0
    return batches[0] if isinstance(found, int) else found


def infer(subject: Subject) -> Batch:
    search = _Search(subject)
    found = search.attempt(_declared(subject, None))
    if not isinstance(found, int):
        return found
    for hint in [] if search.first_failure else _hints(subject)[:_MOST_HINTS]:
        if batch := search.for_hint(hint) or search.doubtful:
            return batch
    reason = "none of its layers suggests a shape"
    if search.first_failure:
        (args, kwargs), error = search.first_failure
        shape = tuple([*args, *kwargs.values()][0].shape)
        reason = f"the first guess, of shape {shape}, gave {summary(error)}"
    raise DivergenceError(
        f"No batch could be inferred for {subject.description}: {reason}.\n"
        "Give its shape, as in --shape 8,3,224,224, or a saved batch with --input batch.pt."
    )
