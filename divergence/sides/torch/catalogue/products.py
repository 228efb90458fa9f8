"""Matrix products, convolutions and attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from divergence.sides.torch.catalogue.entry import (
    CatalogueEntry,
    case,
    constant,
    in_each_layout,
    laid_out,
    transposed,
)


def _weight(*shape: int) -> Tensor:
    return randn(shape) / randn(shape)[0].numel() ** 0.5


def _matrices() -> Iterator[CatalogueEntry]:
    a, b = randn(33, 72), _weight(40, 72).T.contiguous()
    others = {
        "one transposed": case(lambda a, b: a @ transposed(b), a, b),
        "aligned": case(torch.mm, randn(64, 128), _weight(64, 128).T.contiguous()),
        "long": case(torch.mm, torch.rand(8, 4099), torch.rand(4099, 8) / 64),
        "one row": case(torch.mm, a[:1], b),
        "small": case(torch.mm, a * 1e-2, b),
        "large": case(torch.mm, a * 100, b * 10),
    }
    yield CatalogueEntry("mm", in_each_layout(torch.mm, a, b) | others)
    long = {"long": case(F.linear, randn(5, 2053), _weight(8, 2053), randn(8))}
    yield CatalogueEntry(
        "linear", in_each_layout(F.linear, randn(3, 11, 72), _weight(40, 72), randn(40)) | long
    )
    yield CatalogueEntry(
        "addmm", in_each_layout(partial(torch.addmm, beta=0.5, alpha=2.0), randn(33, 40), a, b)
    )
    batches = randn(5, 17, 24), randn(5, 24, 19) / 5
    broadcast = case(torch.matmul, randn(2, 5, 17, 24), batches[1])
    long = {"long": case(torch.bmm, randn(2, 5, 2053), randn(2, 2053, 4) / 45)}
    yield CatalogueEntry("bmm", in_each_layout(torch.bmm, *batches) | {"broadcast": broadcast} | long)
    yield CatalogueEntry("cross", {"plain": case(torch.linalg.cross, randn(37, 3), randn(37, 3))})
    yield CatalogueEntry(
        "baddbmm", in_each_layout(partial(torch.baddbmm, alpha=0.5), randn(5, 17, 19), *batches)
    )
    yield CatalogueEntry("mv", in_each_layout(torch.mv, a, randn(72)))
    yield CatalogueEntry("dot", {"long": case(torch.dot, torch.rand(20_011), torch.rand(20_011))})
    yield CatalogueEntry(
        "cdist", {"plain": case(torch.cdist, randn(12, 16), randn(9, 16))}, dtypes=("float32",)
    )
    yield CatalogueEntry("bilinear", {"plain": case(F.bilinear, randn(9, 8), randn(9, 6), _weight(5, 8, 6))})
    spectrum = in_each_layout(lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(6, 48))
    inverse = case(lambda x, y: torch.fft.irfft(torch.complex(x, y)), randn(6, 25), randn(6, 25))
    yield CatalogueEntry("fft", spectrum | {"inverse": inverse}, dtypes=("float32",))
    square = randn(3, 9, 9) / 6 + torch.eye(9) * 2
    solvers = {
        "solve": case(torch.linalg.solve, square, randn(3, 9, 4)),
        "inverse": case(torch.linalg.inv, square),
        "cholesky": case(torch.linalg.cholesky, square @ square.mT),
        "determinant": case(torch.logdet, square),
    }
    yield CatalogueEntry("linear algebra", solvers, dtypes=("float32",))


def _convolutions() -> Iterator[CatalogueEntry]:
    x = randn(6, 16, 11, 9)
    padded = partial(F.conv2d, padding=1)
    yield CatalogueEntry("conv2d 3x3", in_each_layout(padded, x, _weight(16, 16, 3, 3), randn(16)))
    yield CatalogueEntry("conv2d 1x1", in_each_layout(F.conv2d, x, _weight(24, 16, 1, 1)))
    yield CatalogueEntry(
        "conv2d 5x5", {"padded": case(partial(F.conv2d, padding=2), x, _weight(16, 16, 5, 5))}
    )
    geometry = {
        "strides": case(partial(F.conv2d, stride=2, padding=3), randn(4, 3, 17, 15), _weight(8, 3, 7, 7)),
        "dilation": case(partial(F.conv2d, dilation=2, padding=(2, 1)), x, _weight(8, 16, 3, 3)),
        "groups": case(partial(F.conv2d, groups=4), x, _weight(8, 4, 3, 2), randn(8)),
        "one image": case(F.conv2d, x[:1], _weight(8, 16, 3, 3)),
    }
    yield CatalogueEntry("conv2d shapes", geometry)
    yield CatalogueEntry(
        "conv2d depthwise", in_each_layout(partial(padded, groups=16), x, _weight(16, 1, 3, 3))
    )
    yield CatalogueEntry(
        "conv1d", in_each_layout(partial(F.conv1d, padding=2), randn(6, 16, 37), _weight(12, 16, 5))
    )
    volume = randn(2, 8, 5, 6, 7), _weight(8, 8, 3, 3, 3)
    yield CatalogueEntry("conv3d", in_each_layout(partial(F.conv3d, padding=1), *volume))
    upwards = partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1)
    yield CatalogueEntry(
        "conv_transpose2d", in_each_layout(upwards, x[:4, :, :6], _weight(16, 8, 3, 3), randn(8))
    )
    along_time = case(partial(F.conv_transpose1d, stride=2), randn(4, 16, 19), _weight(16, 8, 4))
    yield CatalogueEntry("conv_transpose1d", {"plain": along_time})


def _attention() -> Iterator[CatalogueEntry]:
    attend, (q, k, v) = F.scaled_dot_product_attention, randn(3, 2, 4, 19, 16)
    is_real = torch.arange(19) < torch.tensor([19, 11])[:, None, None, None]
    cases = {
        "plain": case(attend, q, k, v),
        "heads last": laid_out(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), attend, q, k, v),
        "causal": case(partial(attend, is_causal=True), q, k, v),
        "padding": case(attend, q, k, v, is_real),
        "masked rows": case(attend, q, k, v, is_real & is_real.mT),
        "bias": case(attend, q, k, v, constant(randn(2, 4, 19, 19))),
        "large scores": case(attend, q * 3, k * 3, v),
        "one query": case(attend, q[:, :, :1], k, v),
        "long": case(attend, q[:1, :1], *randn(2, 1, 1, 600, 16)),
        "shared heads": case(partial(attend, enable_gqa=True), q, k[:, :2], v[:, :2]),
    }
    yield CatalogueEntry("attention", cases)


def entries() -> Iterator[CatalogueEntry]:
    yield from (*_matrices(), *_convolutions(), *_attention())
