"""Small changes that let one model take the same path on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from divergence.runtime.boundaries import patched
from divergence.runtime.settings import applied
from divergence.spec import Side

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


def _recurrent(real: Callable[..., Any], side: Side, zeroed: Callable[[], None] | None) -> Callable[..., Any]:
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
        with applied(Side.parse("cpu+onednn=off+cudnn=off")):  # spelled out, its matmuls can be rounded
            return real(*changed)

    return run


@contextmanager
def portable(side: Side, training: bool, zeroed: Callable[[], None] | None) -> Iterator[None]:
    """With `zeroed`, dropout that some devices hide inside a kernel is turned off, and reported to it."""
    with ExitStack() as stack:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            stack.enter_context(patched(torch._VF, name, _recurrent(getattr(torch._VF, name), side, zeroed)))
        pack = torch._VF._pack_padded_sequence  # its lengths belong on the CPU, but moved with the batch
        stack.enter_context(
            patched(torch._VF, "_pack_padded_sequence", lambda x, n, *rest: pack(x, n.cpu(), *rest))
        )
        # The weights were flattened as they were installed; doing it again would move them in mid-pass.
        stack.enter_context(patched(torch.nn.RNNBase, "flatten_parameters", lambda _: None))
        if zeroed and training:  # only then: a function mode turns off the fused inference path
            stack.enter_context(_NoAttentionDropout(zeroed))
        yield


@contextmanager
def without_checkpointing(tell: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Run checkpointed code once, like any other, so that its backward pass sees the guided values."""

    def keep_everything(*_: Any, **__: Any) -> Iterator[None]:
        tell("a checkpoint")
        yield

    module = torch.utils.checkpoint
    with ExitStack() as stack:
        stack.enter_context(
            patched(module.CheckpointFunction, "apply", staticmethod(lambda run, _, *args: run(*args)))
        )
        for name in dir(module):
            if name.startswith("_checkpoint_without_reentrant_generator"):  # torch 2.14 has two
                stack.enter_context(patched(module, name, keep_everything))
        yield
