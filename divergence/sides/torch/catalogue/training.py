"""Losses, and the steps of optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn

from divergence.sides.torch.catalogue.entry import CatalogueEntry, Function, case, constant, in_each_layout
from divergence.spec import Job, Training

_OPTIMIZERS = {
    "sgd": "sgd+momentum=0.9+nesterov=on+weight_decay=0.01", "sgd fused": "sgd+momentum=0.9+fused=on",
    "adam": "adam+foreach=off+amsgrad=on", "adamw foreach": "adamw+foreach=on",
    "adamw fused": "adamw+fused=on", "rmsprop": "rmsprop+momentum=0.5", "adagrad": "adagrad",
}  # fmt: skip


def _ctc(scores: Tensor, labels: Tensor) -> Tensor:
    return F.ctc_loss(scores.log_softmax(2), labels, torch.tensor([20, 20, 14]), torch.tensor([5, 3, 4]))


def _losses() -> Iterator[CatalogueEntry]:
    scores, labels = randn(24, 37) * 2, randint(37, (24,))
    ignored = labels.masked_fill(torch.arange(24) % 3 == 0, -100)
    others = {
        "ignored rows": case(F.cross_entropy, scores, ignored),
        "smoothed": case(partial(F.cross_entropy, label_smoothing=0.1), scores, ignored),
        "weighted": case(F.cross_entropy, scores, labels, constant(rand(37) + 0.5)),
        "large": case(F.cross_entropy, scores * 30, labels),
        "many classes": case(F.cross_entropy, randn(4, 10_007), labels[:4]),
        "pixels": case(partial(F.cross_entropy, ignore_index=4), randn(2, 5, 6, 7), randint(5, (2, 6, 7))),
        "probabilities": case(F.cross_entropy, scores, constant(randn(24, 37).softmax(1))),
    }
    yield CatalogueEntry("cross_entropy", in_each_layout(F.cross_entropy, scores, labels) | others)
    of_two: dict[str, Function] = {
        "mse_loss": F.mse_loss, "l1_loss": F.l1_loss, "smooth_l1_loss": F.smooth_l1_loss,
        "huber_loss": F.huber_loss, "bce_with_logits": F.binary_cross_entropy_with_logits,
        "bce": lambda x, y, **options: F.binary_cross_entropy(x.sigmoid() * 0.98 + 0.01, y, **options),
        "soft_margin_loss": lambda x, y, **options: F.soft_margin_loss(x / 4, (y - 0.5).sign(), **options),
        "kl_div": lambda x, y, reduction="sum": F.kl_div(x, y, reduction=reduction),
    }  # fmt: skip
    for name, function in of_two.items():
        targets = constant(rand(24, 37) * 0.98 + 0.01)
        by_element = case(partial(function, reduction="none"), scores * 10, targets)
        long = case(function, randn(12_007), constant(rand(12_007) * 0.98 + 0.01))
        others = {"large, unreduced": by_element, "long": long}
        yield CatalogueEntry(name, in_each_layout(function, scores, targets) | others)
    weighted = case(
        lambda x, y, weight: F.binary_cross_entropy_with_logits(x, y, pos_weight=weight),
        scores,
        constant(rand(24, 37)),
        constant(rand(37) * 4),
    )
    yield CatalogueEntry("bce_with_logits, weighted", {"plain": weighted})
    yield CatalogueEntry(
        "multi_margin_loss", {"plain": case(F.multi_margin_loss, scores, labels)}, dtypes=("float32",)
    )
    yield CatalogueEntry("cosine_similarity", in_each_layout(F.cosine_similarity, scores, randn(24, 37)))
    yield CatalogueEntry(
        "ctc_loss", {"plain": case(_ctc, randn(20, 3, 8), randint(1, 8, (3, 5)))}, dtypes=("float32",)
    )


class _Scale(nn.Module):
    """Its own arithmetic is only a product by element, so that little but the optimizer is tested."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def entries() -> Iterator[CatalogueEntry]:
    yield from _losses()
    for name, optimizer in _OPTIMIZERS.items():
        job = Job(train=True, training=Training(3, optimizer, lr=0.1, clip=1.0))
        for title, weight in ((name, randn(19, 37)), (f"{name}, transposed", randn(37, 19).T)):
            yield CatalogueEntry(title, {"plain": case(_Scale(weight), randn(19, 37))}, job, ("float32",))
