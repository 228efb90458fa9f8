"""Normalisation, pooling, resizing, and the recurrent and transformer layers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randn

from divergence.sides.torch.catalogue.entry import CatalogueEntry, Function, case, constant, in_each_layout
from divergence.spec import Job


def _normalisations() -> Iterator[CatalogueEntry]:
    image, rows = randn(6, 8, 7, 5), randn(5, 7, 37)
    of_channels, of_features = (rand(8) + 0.5, randn(8)), (rand(37) + 0.5, randn(37))
    kinds: dict[str, tuple[Function, Tensor, tuple[Tensor, ...]]] = {
        "batch_norm": (
            lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True),
            image,
            of_channels,
        ),
        "group_norm": (lambda x, *affine: F.group_norm(x, 2, *affine), image, of_channels),
        "instance_norm": (lambda x, *affine: F.instance_norm(x, None, None, *affine), image, of_channels),
        "layer_norm": (lambda x, *affine: F.layer_norm(x, (37,), *affine), rows, of_features),
        "rms_norm": (lambda x, weight: F.rms_norm(x, (37,), weight, 1e-6), rows, of_features[:1]),
    }
    for name, (function, x, affine) in kinds.items():
        values = {"large mean": case(function, x + 30, *affine), "small": case(function, x / 300, *affine)}
        values["many"] = case(function, randn(2, 8, 37, 29) if x is image else randn(521, 37), *affine)
        yield CatalogueEntry(name, in_each_layout(function, x, *affine) | values)
    scaled = nn.utils.parametrizations.weight_norm(nn.Linear(37, 9))
    yield CatalogueEntry("weight_norm", {"plain": case(scaled, rows)})
    yield CatalogueEntry(
        "layer_norm long", {"plain": case(lambda x: F.layer_norm(x, (8195,)), randn(3, 8195) + 1)}
    )
    running = {
        "images": case(nn.BatchNorm2d(8), image * 2 + 1),
        "few rows": case(nn.BatchNorm1d(8), randn(3, 8)),
    }
    yield CatalogueEntry("batch_norm statistics", running)
    stored = constant(randn(8)), constant(rand(8) + 0.5)
    yield CatalogueEntry("batch_norm in eval", in_each_layout(F.batch_norm, image, *stored, *of_channels))


def _pooling() -> Iterator[CatalogueEntry]:
    x = randn(3, 6, 13, 11)
    distinct = (
        torch.rand(3, 6, 13 * 11).argsort(-1).reshape(x.shape) - 200
    ) / 64  # all below the padding's 0
    window: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}
    ragged = {"ceil mode": case(partial(F.max_pool2d, kernel_size=2, ceil_mode=True), distinct)}
    ragged["dilated"] = case(partial(F.max_pool2d, kernel_size=3, dilation=2), distinct)
    yield CatalogueEntry("max_pool2d", in_each_layout(partial(F.max_pool2d, **window), distinct) | ragged)
    inner = {"padding left out": case(partial(F.avg_pool2d, **window, count_include_pad=False), x)}
    inner["ceil mode"] = case(partial(F.avg_pool2d, kernel_size=2, ceil_mode=True), x)
    yield CatalogueEntry("avg_pool2d", in_each_layout(partial(F.avg_pool2d, **window), x) | inner)
    whole = {"global": case(partial(F.adaptive_avg_pool2d, output_size=1), x)}
    yield CatalogueEntry(
        "adaptive_avg_pool2d", in_each_layout(partial(F.adaptive_avg_pool2d, output_size=(5, 4)), x) | whole
    )
    yield CatalogueEntry(
        "adaptive_max_pool2d", in_each_layout(partial(F.adaptive_max_pool2d, output_size=(5, 4)), distinct)
    )
    volumes = {
        "maximum": case(partial(F.max_pool3d, kernel_size=(1, 2, 2)), distinct[None]),
        "mean": case(partial(F.avg_pool3d, kernel_size=2), x[None]),
        "adaptive maximum": case(partial(F.adaptive_max_pool3d, output_size=3), distinct[None]),
        "adaptive mean": case(partial(F.adaptive_avg_pool3d, output_size=3), x[None]),
    }
    yield CatalogueEntry("pool3d", volumes, dtypes=("float32",))


def _resizing() -> Iterator[CatalogueEntry]:
    x = randn(2, 4, 9, 7)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        cases = in_each_layout(partial(F.interpolate, scale_factor=2, mode=mode), x)
        cases["to a size"] = case(partial(F.interpolate, size=(14, 5), mode=mode), x)
        if "nearest" not in mode:
            cases["aligned"] = case(partial(F.interpolate, size=(20, 16), mode=mode, align_corners=True), x)
        yield CatalogueEntry(f"resize {mode}", cases)
    smaller = partial(F.interpolate, size=(4, 3), mode="bilinear", antialias=True)
    yield CatalogueEntry("resize antialiased", {"plain": case(smaller, x)}, dtypes=("float32",))
    along_time = {
        mode: case(partial(F.interpolate, size=16, mode=mode), x[0]) for mode in ("nearest", "linear")
    }
    yield CatalogueEntry("resize 1d", along_time)
    volumes = {
        mode: case(partial(F.interpolate, scale_factor=2, mode=mode), x[None])
        for mode in ("nearest", "trilinear")
    }
    yield CatalogueEntry("resize 3d", volumes)
    grid = rand(2, 6, 5, 2) * 2.4 - 1.2
    sampled = {
        padding: case(partial(F.grid_sample, padding_mode=padding, align_corners=False), x, grid)
        for padding in ("zeros", "border", "reflection")
    }
    sampled["aligned"] = case(partial(F.grid_sample, align_corners=True), x, grid)
    sampled["bicubic"] = case(partial(F.grid_sample, mode="bicubic", align_corners=False), x, grid)
    sampled["volume"] = case(
        partial(F.grid_sample, align_corners=False), x[None], rand(1, 3, 4, 5, 3) * 2 - 1
    )
    yield CatalogueEntry("grid_sample", sampled, dtypes=("float32",))
    for mode in ("constant", "reflect", "replicate", "circular"):
        cases = in_each_layout(partial(F.pad, pad=(2, 1, 0, 3), mode=mode), x)
        cases["one dimension"] = case(partial(F.pad, pad=(3, 1), mode=mode), x[0])
        cases["three dimensions"] = case(partial(F.pad, pad=(1, 2, 2, 0, 1, 1), mode=mode), x[None])
        yield CatalogueEntry(f"pad {mode}", cases)
    yield CatalogueEntry("pixel_shuffle", in_each_layout(partial(F.pixel_shuffle, upscale_factor=2), x))
    yield CatalogueEntry("unfold", in_each_layout(partial(F.unfold, kernel_size=3, padding=1, stride=2), x))


class _OnPacked(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(nn.utils.rnn.pack_padded_sequence(x, [7, 5, 2, 1]))[0].data


def _sequences() -> Iterator[CatalogueEntry]:
    x = randn(7, 4, 16)
    for name, kind in (("lstm", nn.LSTM), ("gru", nn.GRU)):
        cases = {
            "plain": case(kind(16, 16), x),
            "deep, both ways": case(kind(16, 16, 2, batch_first=True, bidirectional=True), x),
            "packed": case(_OnPacked(kind(16, 16, bidirectional=True)), x),
        }
        yield CatalogueEntry(name, cases)
    yield CatalogueEntry("rnn", {"plain": case(nn.RNN(16, 16), x)})
    yield CatalogueEntry(
        "recurrent cells", {"lstm": case(nn.LSTMCell(16, 16), x[0]), "gru": case(nn.GRUCell(16, 16), x[0])}
    )
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    yield CatalogueEntry("encoder in inference", {"plain": case(encoder, x)}, Job(backward=False))


def entries() -> Iterator[CatalogueEntry]:
    yield from (*_normalisations(), *_pooling(), *_resizing(), *_sequences())
