"""Small changes that let one model take the same path on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from divergence.sides.patching import patched
from divergence.sides.torch import internals
from divergence.sides.torch.settings import applied
from divergence.spec import SideSpec

_DROPOUT_POSITION: dict[Any, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}


class _NoAttentionDropout(TorchFunctionMode):
    def __init__(self, zeroed: Callable[[], None]) -> None:
        super().__init__()
        self._zeroed = zeroed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (position := _DROPOUT_POSITION.get(func)) is not None and kwargs.get("training", True):
            if len(args) > position and args[position]:
                args = (*args[:position], 0.0, *args[position + 1 :])
                self._zeroed()
            elif kwargs.get("dropout_p"):
                kwargs = {**kwargs, "dropout_p": 0.0}
                self._zeroed()
        return func(*args, **kwargs)


def _recurrent(
    real: Callable[..., Any], side: SideSpec, zeroed: Callable[[], None] | None
) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        changed = list(args)
        dropout = 6 if isinstance(args[3], list | tuple) else 5  # a packed sequence has one more argument
        train = dropout + 1
        if zeroed and args[train] and args[dropout]:
            changed[dropout] = 0.0  # with one layer it does nothing, but cuDNN would still draw a seed
            if args[dropout - 1] > 1:
                zeroed()
        if args[0].is_cuda and not args[train] and torch.is_grad_enabled():
            # cuDNN refuses a backward pass in eval mode. Training without dropout computes the same.
            changed[dropout], changed[train] = 0.0, True
        if side.get("tf32") != "emulate":
            return real(*changed)
        with applied(SideSpec.parse("cpu+onednn=off+cudnn=off")):  # spelled out, its matmuls can be rounded
            return real(*changed)

    return run


@contextmanager
def device_parity(side: SideSpec, training: bool, zeroed: Callable[[], None] | None) -> Iterator[None]:
    """With `zeroed`, dropout that some devices hide inside a kernel is turned off, and reported to it."""
    with ExitStack() as stack:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            stack.enter_context(internals.wrapped_function(name, lambda real: _recurrent(real, side, zeroed)))
        # A packed sequence's lengths belong on the CPU, but moved with the batch.
        stack.enter_context(
            internals.wrapped_packing(lambda pack: lambda x, lengths, *rest: pack(x, lengths.cpu(), *rest))
        )
        # The weights were flattened as they were installed; doing it again would move them in mid-pass.
        stack.enter_context(patched(torch.nn.RNNBase, "flatten_parameters", lambda _: None))
        if zeroed and training:  # only then: a function mode turns off the fused inference path
            stack.enter_context(_NoAttentionDropout(zeroed))
        yield
