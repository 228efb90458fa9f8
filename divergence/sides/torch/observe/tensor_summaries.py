"""The sketch of numerics/summary.py, made by torch on each tensor's own device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from divergence.numerics import summary
from divergence.numerics.formats import MASK, coarsest
from divergence.numerics.shards import Shard
from divergence.numerics.sketch import SIZE, Sketch
from divergence.sides import summaries
from divergence.sides.torch import distributed, tensors
from divergence.trace.schema import Stored

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK = 1 << 22  # elements, which bounds the memory that a cast takes


Block = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # some rows of a tensor, between their signs


class Summarised(NamedTuple):
    whole: Stored
    norms: list[float]  # of each tensor


@lru_cache(1024)
def _signs(
    shape: tuple[int, ...], shard: Shard | None, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    left, right = summary.signs(shard.shape, shard.axes) if shard else summary.signs(shape)
    return torch.from_numpy(left).to(device, dtype), torch.from_numpy(right).to(device, dtype)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    piece = distributed.local(tensor).detach()
    piece = (
        piece.dequantize() if piece.is_quantized else piece if tensors.is_dense(piece) else piece.to_dense()
    )
    return torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece


def _work_dtype(piece: torch.Tensor) -> torch.dtype:
    """CUDA gets float64, since float32 there may mean TF32."""
    return torch.float64 if piece.is_cuda or piece.dtype == torch.float64 else torch.float32


def _blocks(piece: torch.Tensor, shard: Shard | None) -> Iterator[Block]:
    work = _work_dtype(piece)
    if shard is None and max(piece.shape, default=0) > summary.LONGEST:
        piece = torch.nn.functional.pad(piece.reshape(-1), (0, -piece.numel() % summary.WIDTH)).view(
            -1, summary.WIDTH
        )
    left, right = _signs(tuple(piece.shape), shard, piece.device, work)
    matrix, rows = piece.reshape(left.shape[1], right.shape[0]), max(_BLOCK // max(right.shape[0], 1), 1)
    for start in range(0, len(matrix), rows):
        yield left[:, start : start + rows], matrix[start : start + rows].to(work), right


def _figures(blocks: Iterable[Block], device: torch.device, without_masks: bool) -> torch.Tensor:
    """The projections, the sum of the squares, and how many elements were left out."""
    found = []
    for left, block, right in blocks:
        skipped = block.new_zeros(1)
        if without_masks:
            usable = block.isfinite() & (block > -MASK)
            block, skipped = torch.where(usable, block, 0), skipped + (~usable).sum()
        flat = block.reshape(-1)
        found.append(torch.cat([(left @ block @ right).view(-1), flat.dot(flat).view(1), skipped]))
    return torch.stack(found).sum(0) if found else torch.zeros(SIZE + 2, device=device)


def _word_sum(piece: torch.Tensor) -> torch.Tensor:
    words = piece.view(_WORDS[piece.element_size()]) if piece.dtype != torch.bool else piece
    return words.sum(dtype=torch.int64 if words.element_size() == 8 else torch.int32).long()


def _on_the_host(values: list[torch.Tensor]) -> np.ndarray:
    """With one copy where they share a device, since each copy waits for it."""
    if len({(value.device, value.dtype) for value in values}) == 1:
        return torch.stack(values).cpu().numpy()
    return np.stack([value.cpu().numpy() for value in values])


def _copies(shard: Shard | None) -> int:
    """How many ranks' pieces make the whole."""
    return math.prod(axis.size for axis in shard.axes if axis.split.kind in ("shard", "sum")) if shard else 1


def summarise(
    values: Sequence[torch.Tensor], with_checksum: bool = True, as_whole: bool = True
) -> Summarised:
    """Several tensors as one. With `as_whole`, a shard counts as often as there are shards."""
    pieces = [_plain(value) for value in values]
    shards = [
        distributed.shard_of(value) if as_whole and not value.is_complex() else None for value in values
    ]
    with torch.no_grad(), torch.autocast(pieces[0].device.type, enabled=False):
        sums = [
            _figures(_blocks(x, shard), x.device, without_masks=False) for x, shard in zip(pieces, shards)
        ]
        figures = _on_the_host(sums).astype(np.float64)
        for number in np.flatnonzero(~(figures[:, SIZE] < MASK**2)):  # only these can hold a mask, inf or NaN
            blocks = _blocks(pieces[number], shards[number])
            figures[number] = _figures(blocks, pieces[number].device, without_masks=True).cpu().numpy()
        word_sum = (
            sum(_on_the_host([_word_sum(piece) for piece in pieces]).tolist()) if with_checksum else None
        )
    figures *= np.array([_copies(shard) for shard in shards])[:, None]
    total = figures.sum(0)
    numbers = Sketch(total[:SIZE], math.sqrt(total[SIZE]), int(total[SIZE + 1]))
    sizes = [value if as_whole else piece for value, piece in zip(values, pieces)]
    shape = tuple(sizes[0].shape) if len(values) == 1 else (sum(each.numel() for each in sizes),)
    names = [tensors.dtype_name(piece.dtype) for piece in pieces]
    whole = summaries.stored(coarsest(names) or names[0], shape, word_sum, numbers)
    return Summarised(whole, np.sqrt(figures[:, SIZE]).tolist())


def summarise_by_row(value: torch.Tensor, signs: summary.RowSigns, has_masks: bool) -> Stored:
    matrix, word_sums = _plain(value).reshape(-1, len(signs.right)), []
    work, device = _work_dtype(matrix), matrix.device
    left, right = (torch.from_numpy(each).to(device, work) for each in (signs.left, signs.right))

    def blocks() -> Iterator[Block]:
        step = max(_BLOCK // matrix.shape[1], 1)
        for start in range(0, len(signs.picked), step):
            if len(signs.picked) == len(matrix):
                block = matrix[start : start + step]
            else:
                block = matrix[torch.from_numpy(signs.picked[start : start + step]).to(device)]
            word_sums.append(_word_sum(block))
            yield left[:, start : start + step], block.to(work), right

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        total = _figures(blocks(), device, has_masks).cpu().numpy().astype(np.float64)
    numbers = Sketch(total[:SIZE], math.sqrt(total[SIZE]), int(total[SIZE + 1]))
    word_sum = sum(map(int, word_sums))
    return summaries.stored(
        tensors.dtype_name(matrix.dtype), (len(signs.picked) * matrix.shape[1],), word_sum, numbers
    )
