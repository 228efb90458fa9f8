"""An op computed without its own kernel. The CPU's float64 kernel can share a fault with its float32 one."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch

from divergence.sides.torch import internals
from divergence.sides.torch.ops import facts, map_tensors

_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt abs floor ceil trunc hypot reciprocal"
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_IN_NUMPY: dict[str, Any] = {
    **{name: getattr(np, name) for name in (*_SAME_NAME.split(), *_TRIGONOMETRIC)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in (*_TRIGONOMETRIC, "tan2")},
    "erf": np.vectorize(math.erf, otypes="d"), "erfc": np.vectorize(math.erfc, otypes="d"),
    "rsqrt": lambda x: 1 / np.sqrt(x), "mm": np.matmul, "bmm": np.matmul, "neg": np.negative,
    "mul": np.multiply, "div": np.divide, "pow": np.power, "nonzero": np.argwhere, "cumsum": np.cumsum,
}  # fmt: skip


class _Needed(Exception):
    """The spelled-out form comes down to the op itself."""


class _Without(internals.Mode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = getattr(getattr(func, "impl_aten", None), "__name__", "")  # what a primitive runs
        if self._name in (facts(func).name, kernel.removeprefix("special_")):
            raise _Needed
        return func(*args, **(kwargs or {}))


def spelled_out(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result for float64 operands, by NumPy or by other ops. None if there is no such form."""
    op = facts(func)
    if op.name in _IN_NUMPY and not kwargs:
        with np.errstate(all="ignore"):
            return torch.as_tensor(_IN_NUMPY[op.name](*map_tensors(args, lambda t: t.detach().numpy())))
    own = {"convolution": _convolution, "convolution_backward": _convolution_backward}
    if (spell := own.get(op.name) or internals.decomposition(func)) is None:
        return None
    try:
        with _Without(op.name):
            result = spell(*args, **kwargs)
    except (_Needed, RuntimeError, TypeError, AssertionError):  # decompositions cover only some arguments
        return None
    return None if result is NotImplemented else result


def _taps(x: torch.Tensor, weight: torch.Tensor, stride: Any, padding: Any, dilation: Any) -> Any:
    """The padded input, and for each place in the kernel the index of the elements that it meets."""
    rank = weight.dim() - 2
    stride, padding, dilation = (list(v) * (rank // len(v)) for v in (stride, padding, dilation))
    padded = torch.nn.functional.pad(x, [size for size in reversed(padding) for _ in range(2)])
    spans = [n - d * (k - 1) for n, d, k in zip(padded.shape[2:], dilation, weight.shape[2:])]
    taps = {
        (..., *place): (
            ...,
            *(slice(k * d, k * d + n, s) for k, d, n, s in zip(place, dilation, spans, stride)),
        )
        for place in itertools.product(*map(range, weight.shape[2:]))
    }
    return padded, taps, (..., *(slice(p, p + n) for p, n in zip(padding, x.shape[2:])))


def _convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = geometry
    if transposed:
        return NotImplemented
    padded, taps, _ = _taps(x, weight, stride, padding, dilation)
    padded, kernel = padded.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    terms = (torch.einsum("ngi...,goi->ngo...", padded[met], kernel[place]) for place, met in taps.items())
    result = sum(terms, torch.zeros(())).flatten(1, 2)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.dim() - 2))


def _convolution_backward(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = rest
    if transposed:
        return NotImplemented
    padded, taps, unpadded = _taps(x, weight, stride, padding, dilation)
    padded, kernel = padded.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    grouped = gradient.unflatten(1, (groups, -1))
    of_input, of_kernel = torch.zeros_like(padded), torch.zeros_like(kernel)
    for place, met in taps.items():
        of_input[met] += torch.einsum("ngo...,goi->ngi...", grouped, kernel[place])
        of_kernel[place] = torch.einsum("ngos,ngis->goi", grouped.flatten(3), padded[met].flatten(3))
    results = (
        of_input[unpadded].flatten(1, 2),
        of_kernel.flatten(0, 1),
        gradient.movedim(1, 0).flatten(1).sum(1),
    )
    return tuple(result if needed else None for result, needed in zip(results, wanted))
