"""Sums, statistics and softmax, along each dimension and over long rows."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn

from divergence.sides.torch.catalogue.entry import (
    CatalogueCase,
    CatalogueEntry,
    Function,
    case,
    constant,
    laid_out,
    transposed,
)

_ALONG_A_DIMENSION: dict[str, Function] = {
    "sum": torch.sum, "mean": torch.mean, "var": torch.var, "std": torch.std, "amax": torch.amax,
    "amin": torch.amin, "logsumexp": torch.logsumexp, "cumsum": torch.cumsum,
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "normalize": lambda x, dim: F.normalize(x, dim=dim),
    "norm of order 1": lambda x, dim: torch.linalg.vector_norm(x, 1, dim),
    "logcumsumexp": torch.logcumsumexp, "softmax": torch.softmax, "log_softmax": torch.log_softmax,
}  # fmt: skip


def _along(function: Function, dim: int) -> Function:
    return lambda x: function(x, dim)


def _cases(function: Function, x: Tensor) -> dict[str, CatalogueCase]:
    last = _along(function, -1)
    return {
        "plain": case(last, x),
        "first dimension": case(_along(function, 0), x),
        "transposed": laid_out(transposed, last, x),
    }


def _masked(function: Function) -> CatalogueCase:
    """The last rows are masked but for one element."""
    lengths = torch.tensor([37, 30, 20, 9, 2, 1, 1])[:, None]
    hidden = constant(torch.arange(37) >= lengths)
    return case(
        lambda x, hidden: function(x.masked_fill(hidden, -torch.inf), -1).masked_fill(hidden, 0),
        randn(7, 37),
        hidden,
    )


def entries() -> Iterator[CatalogueEntry]:
    for name, function in _ALONG_A_DIMENSION.items():
        last, cases = _along(function, -1), _cases(function, randn(19, 37))
        cases["long"] = case(last, rand(2, 5003) if "cum" in name else rand(3, 20_011))
        cases["small"] = case(last, randn(19, 37) * 1e-2)
        cases["large mean"] = case(last, randn(19, 37) * 4 + 100)
        yield CatalogueEntry(name, cases | ({"masked": _masked(function)} if "softmax" in name else {}))
    yield CatalogueEntry(
        "sum of all", {"plain": case(torch.sum, randn(19, 37)), "long": case(torch.sum, rand(30_011))}
    )
    for name, function in (("prod", torch.prod), ("cumprod", torch.cumprod)):
        yield CatalogueEntry(name, _cases(function, rand(9, 11) + 0.5))
    distinct = (torch.randperm(9 * 27).reshape(9, 27) - 120) / 16  # in every dtype, so there is no tie
    picks: dict[str, Function] = {
        "max": torch.max, "min": torch.min, "sort": torch.sort, "median": torch.median,
        "topk": lambda x, dim: x.topk(4, dim), "cummax": lambda x, dim: x.cummax(dim)[0],
        "argmax": lambda x, dim: x.gather(dim, x.argmax(dim, True)),
        "argmin": lambda x, dim: x.gather(dim, x.argmin(dim, True)),
    }  # fmt: skip
    for name, function in picks.items():
        yield CatalogueEntry(name, _cases(function, distinct))
    long_rows = torch.rand(2, 5003).argsort() / 64  # which only float32 tells apart
    cases = {name: case(_along(function, -1), long_rows) for name, function in picks.items()}
    yield CatalogueEntry("picks from long rows", cases, dtypes=("float32",))
