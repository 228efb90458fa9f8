"""Activations, elementary functions and arithmetic, on ordinary, very small and large values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn

from divergence.sides.torch.catalogue.entry import (
    CatalogueEntry,
    Function,
    case,
    channels_last,
    laid_out,
    strided,
    transposed,
)
from divergence.spec import Job

_SHAPE = (9, 37)  # no multiple of a vector's width, so that a kernel's tail runs too
# Each function, and the size of its large operands.
_OF_ANY_NUMBER: dict[str, tuple[Function, float]] = {
    "relu": (F.relu, 1e3), "relu6": (F.relu6, 8), "leaky_relu": (F.leaky_relu, 1e3), "elu": (F.elu, 30),
    "selu": (F.selu, 30), "celu": (partial(F.celu, alpha=0.5), 30), "gelu": (F.gelu, 30),
    "gelu tanh": (partial(F.gelu, approximate="tanh"), 30), "silu": (F.silu, 30), "mish": (F.mish, 30),
    "softplus": (F.softplus, 30), "logsigmoid": (F.logsigmoid, 30), "hardswish": (F.hardswish, 8),
    "hardshrink": (F.hardshrink, 8), "threshold": (partial(F.threshold, threshold=0.5, value=-2), 8),
    "sub from a number": (lambda x: 1 - x, 1e3), "frac": (torch.frac, 8), "hardsigmoid": (F.hardsigmoid, 8),
    "softshrink": (F.softshrink, 8), "sigmoid": (torch.sigmoid, 30), "tanh": (torch.tanh, 30),
    "exp": (torch.exp, 2), "exp2": (torch.exp2, 3), "expm1": (torch.expm1, 2), "erf": (torch.erf, 8),
    "erfc": (torch.erfc, 3), "sin": (torch.sin, 5e3), "cos": (torch.cos, 5e3), "atan": (torch.atan, 100),
    "sinh": (torch.sinh, 2), "cosh": (torch.cosh, 2), "asinh": (torch.asinh, 50), "abs": (torch.abs, 1e3),
    "neg": (torch.neg, 1e3), "sign": (torch.sign, 1e3), "floor": (torch.floor, 100),
    "ceil": (torch.ceil, 100), "round": (torch.round, 100), "trunc": (torch.trunc, 100),
    "clamp": (partial(torch.clamp, min=-0.5, max=1.5), 8), "power of 2": (torch.square, 30),
    "power of 3": (partial(torch.pow, exponent=3), 8),
    "div by a number": (partial(torch.div, other=3.0), 1e3),
}  # fmt: skip
_OF_POSITIVE_NUMBERS: dict[str, Function] = {
    "log": torch.log, "log2": torch.log2, "log10": torch.log10, "digamma": torch.digamma, "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt, "reciprocal": torch.reciprocal, "lgamma": torch.lgamma,
    "power of 0.7": partial(torch.pow, exponent=0.7), "acosh": lambda x: torch.acosh(x + 1.5),
}  # fmt: skip
_WITHIN_ONE: dict[str, Function] = {
    "asin": torch.asin, "acos": torch.acos, "atanh": torch.atanh, "tan": torch.tan, "erfinv": torch.erfinv,
    "log1p": torch.log1p, "logit": lambda x: torch.logit(x / 4 + 0.7), "sinc": lambda x: torch.sinc(x + 1.5),
}  # fmt: skip
# The second operand is positive.
_OF_TWO: dict[str, Function] = {
    "add": partial(torch.add, alpha=0.5), "sub": torch.sub, "mul": torch.mul, "div": torch.div,
    "maximum": torch.maximum, "minimum": torch.minimum, "atan2": torch.atan2, "logaddexp": torch.logaddexp,
    "pow": lambda x, y: y**x, "remainder": torch.remainder, "lerp": lambda x, y: x.lerp(y, 0.3),
    "addcmul": lambda x, y: x.addcmul(x, y, value=0.5), "addcdiv": lambda x, y: x.addcdiv(x, y, value=0.5),
    "fmod": torch.fmod, "hypot": torch.hypot, "xlogy": torch.xlogy,
    "where": lambda x, y: torch.where(x > y, x, -y), "masked_fill": lambda x, y: x.masked_fill(y > 1, -3.0),
}  # fmt: skip


_QUICK_TO_OVERFLOW = ("pow", "addcmul")


def _off_the_kinks(x: Tensor) -> Tensor:
    """Kinks lie at multiples of a half, and kernels may give either slope there."""
    return torch.where((x.bfloat16() * 2).frac() == 0, x * 1.03, x)


def _of_one(name: str, function: Function, plain: Tensor, **others: Tensor) -> CatalogueEntry:
    cases = {
        kind: case(function, _off_the_kinks(values)) for kind, values in {"plain": plain, **others}.items()
    }
    cases["transposed"] = laid_out(transposed, function, _off_the_kinks(plain))
    cases["channels last"] = laid_out(channels_last, function, _off_the_kinks(plain).view(1, 3, 3, -1))
    return CatalogueEntry(name, cases)


def entries() -> Iterator[CatalogueEntry]:
    for name, (function, large) in _OF_ANY_NUMBER.items():
        yield _of_one(name, function, randn(_SHAPE), small=randn(_SHAPE) * 1e-4, large=randn(_SHAPE) * large)
    for name, function in _OF_POSITIVE_NUMBERS.items():
        plain = rand(_SHAPE) * 2 + 0.5
        yield _of_one(name, function, plain, small=plain * 1e-2, large=plain * 1e3)
    for name, function in _WITHIN_ONE.items():
        plain = rand(_SHAPE) * 1.8 - 0.9
        yield _of_one(name, function, plain, small=plain * 1e-4)
    for name, function in _OF_TWO.items():
        x, y = randn(_SHAPE), rand(_SHAPE) + 0.5
        cases = {"plain": case(function, x, y), "broadcast": case(function, x, y[:, :1])}
        cases["transposed"] = case(lambda x, y, function=function: function(transposed(x), y), x, y)
        if name not in _QUICK_TO_OVERFLOW:
            cases |= {"small": case(function, x * 1e-2, y * 1e-2), "large": case(function, x * 100, y * 100)}
        yield CatalogueEntry(name, {**cases, "strided": laid_out(strided, function, x, y)})
    x = randn(4, 6, 12)
    yield CatalogueEntry("prelu", {"plain": case(F.prelu, x, rand(6))})
    parts = randn(_SHAPE), randn(_SHAPE)
    with_complex_numbers = {
        "polar": case(lambda size, angle: torch.view_as_real(torch.polar(size.exp(), angle)), *parts),
        "product": case(
            lambda x, y: torch.view_as_real(torch.complex(x, y) * torch.complex(y, -2 * x)), *parts
        ),
        "size": case(lambda x, y: torch.complex(x, y).abs(), *parts),
        "angle": case(lambda x, y: torch.complex(x, y).angle(), *parts),
    }
    yield CatalogueEntry("complex numbers", with_complex_numbers, dtypes=("float32",))
    yield CatalogueEntry("glu", {"plain": case(F.glu, x), "transposed": laid_out(transposed, F.glu, x)})
    yield CatalogueEntry("dropout", {"plain": case(F.dropout, x), "by channel": case(F.dropout1d, x)})
    tests = {
        "comparisons": case(
            lambda x, y: [x < y, x <= y, x > y, x >= y, x == y, x != y], x.round(), x.flip(0).round()
        ),
        "logic": case(
            lambda x, y: [x & y, x | y, x ^ y, ~x, x.any(-1), y.all(-1)], x > 1.5, x.flip(0) > -1.5
        ),
        "not numbers": case(
            lambda x: [x.isnan(), x.isinf(), x.nan_to_num(0, 1, -1)], x.round() / x.flip(0).round()
        ),
        "whole numbers": case(lambda n: [n // 7, n % 7, n * n, n.cumsum(-1), n.sum(-1)], (x * 1e4).long()),
        "ranges": case(
            lambda x: [torch.arange(0, 9, 0.25, device=x.device), torch.linspace(-1, 2, 37, device=x.device)],
            x,
        ),
    }
    yield CatalogueEntry("tests and counts", tests, Job(backward=False), ("float32",))
    casts = {
        "to float16": case(lambda x: x.half().to(x.dtype), x),
        "to bfloat16": case(lambda x: x.bfloat16().to(x.dtype), x),
        "to whole numbers": case(lambda x: x.long() + x, x * 100),
    }
    yield CatalogueEntry("casts", casts, dtypes=("float32",))
