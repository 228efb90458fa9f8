"""Lookups, scatters and copies. Indices repeat, since colliding sums are where races show."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import randint, randn

from divergence.sides.torch.catalogue.entry import CatalogueEntry, Function, case, in_each_layout
from divergence.spec import Job


def entries() -> Iterator[CatalogueEntry]:
    table, ids = randn(11, 24), randint(11, (400,))
    values, places = randn(400, 24), randint(11, (400, 24))
    padded = {"padding": case(lambda table, ids: F.embedding(ids, table, padding_idx=3), table, ids)}
    yield CatalogueEntry(
        "embedding", in_each_layout(lambda table, ids: F.embedding(ids, table), table, ids) | padded
    )
    bags = {
        mode: case(
            lambda table, ids, mode=mode: F.embedding_bag(ids, table, mode=mode), table, ids.view(80, 5)
        )
        for mode in ("sum", "mean")
    }
    yield CatalogueEntry("embedding_bag", bags)
    lookups: dict[str, Function] = {
        "index": lambda table, ids: table[ids],
        "index_select": lambda table, ids: table.index_select(0, ids),
        "index_select of columns": lambda table, ids: table.index_select(1, ids),
        "take": torch.take,
    }
    for name, function in lookups.items():
        yield CatalogueEntry(name, in_each_layout(function, table, ids))
    yield CatalogueEntry(
        "gather", in_each_layout(lambda table, places: table.gather(0, places), table, places)
    )
    scatters: dict[str, Function] = {
        "index_add": lambda table, values, places: table.index_add(0, places[:, 0], values),
        "index_put": lambda table, values, places: table.index_put((places[:, 0],), values, accumulate=True),
        "scatter_add": lambda table, values, places: table.scatter_add(0, places, values),
        "scatter_reduce": lambda table, values, places: table.scatter_reduce(0, places, values, "mean"),
    }
    for name, function in scatters.items():
        yield CatalogueEntry(name, in_each_layout(function, table, values, places))
    order = torch.rand(11, 24).argsort(1)
    distinct = (torch.randperm(11 * 24).view(11, 24) - 128) / 16
    overwritten = {
        "index_copy": case(lambda x, order: x.index_copy(1, order[0, :9], x[:, :9] * 2), table, order),
        "index_fill": case(lambda x, order: x.index_fill(1, order[0, :9], -2), table, order),
        "masked_scatter": case(lambda x, order: x.masked_scatter(order < 9, x * 2), table, order),
        "largest": case(
            lambda x, order: x.scatter_reduce(1, order // 4, x, "amax", include_self=False), distinct, order
        ),
    }
    yield CatalogueEntry("writing by index", overwritten)
    yield CatalogueEntry(
        "scatter", in_each_layout(lambda x, order: torch.zeros_like(x).scatter(1, order, x), table, order)
    )
    yield CatalogueEntry(
        "masked_select", in_each_layout(torch.masked_select, table, torch.rand(11, 24) < 0.5)
    )
    counts = {
        "nonzero": case(torch.nonzero, table > 0.5),
        "one_hot": case(partial(F.one_hot, num_classes=11), ids),
        "bincount": case(torch.bincount, ids),
        "unique": case(partial(torch.unique, return_counts=True), ids),
        "searchsorted": case(torch.searchsorted, table[0].sort().values, values[:8]),
    }
    yield CatalogueEntry("finding and counting", counts, Job(backward=False), ("float32",))
    copies: dict[str, Function] = {
        "cat": lambda x: torch.cat([x, x[:, :2].flip(0), x], 1),
        "stack": lambda x: torch.stack([x, x * 2], 2),
        "slice": lambda x: x[1:, ::2, :, 1:-1].contiguous(),
        "repeat": lambda x: x.repeat(2, 1, 1, 2),
        "repeat_interleave": partial(torch.repeat_interleave, repeats=3, dim=1),
        "flip": partial(torch.flip, dims=(1, 3)),
        "roll": partial(torch.roll, shifts=(2, -1), dims=(1, 3)),
        "diagonal": lambda x: x.diagonal(1, 2, 3).contiguous(),
        "split": lambda x: torch.cat(x.split([2, 3], 1)[::-1], 1),
        "assignment": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 2, 4).select_scatter(x[0], 0, 2),
        "tril": lambda x: x.tril() + x.tril(-2),
        "triu": partial(torch.triu, diagonal=1),
    }
    for name, function in copies.items():
        yield CatalogueEntry(name, in_each_layout(function, randn(3, 5, 7, 6)))
