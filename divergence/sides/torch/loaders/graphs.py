"""What TorchScript and torch.export models have in common once they are rebuilt as Python modules.

A saved graph names the device and dtype that it was made with. Here both follow the side that runs it.
"""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.patching import patched
from divergence.sides.torch import internals, trees
from divergence.sides.torch.subject import ModelStructure

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DTYPE_CODES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}  # TorchScript's


@dataclass
class GraphAnatomy(ModelStructure):
    """Shared by all the layers of one graph."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    saved_dtype: torch.dtype = torch.float32
    frozen_modes: set[bool] = field(default_factory=set)  # of dropout and batch norm; True is training
    signature: inspect.Signature = field(default_factory=inspect.Signature)
    traced: tuple[Any, ...] = ()  # the arguments of a trace, as meta tensors
    tied: dict[Any, torch.Tensor] = field(default_factory=dict)  # by their memory in the saved model

    def scope(self, device: torch.device) -> AbstractContextManager[None]:
        return patched(self, "device", device)

    def note_mode(self, op: str, arguments: dict[str, Any]) -> None:
        """Remember the mode among an op's constant arguments, if the op computes something else by it."""
        mode = arguments.get("train", arguments.get("training"))
        rate = arguments.get("p", arguments.get("dropout"))
        keeps_statistics = "batch_norm" in op and arguments.get("running_mean", ...) is not None
        if mode is not None and (rate or keeps_statistics):
            self.frozen_modes.add(bool(mode))

    def notes(self) -> list[str]:
        frozen = "The graph was saved in train mode, so its dropout and batch norm stay in it."
        return [frozen] if True in self.frozen_modes else []


class GraphLayer(nn.Module):
    """A layer whose own code is part of a saved graph."""

    def __init__(self, anatomy: GraphAnatomy) -> None:
        super().__init__()
        self._anatomy = anatomy
        self._dtype: torch.dtype | None = None  # what the saved dtype has become in this pass

    def train(self, mode: bool = True) -> GraphLayer:
        if mode and self._anatomy.frozen_modes == {False}:
            raise DivergenceError(
                "This graph was saved in eval mode, and its dropout and batch norm cannot leave it. "
                "Drop --train, or save it again after model.train()."
            )
        return super().train(mode)

    def hold_tensor(self, name: str, tensor: torch.Tensor, trains: bool) -> None:
        """Take a parameter or buffer. Tensors that were one in the saved model stay one."""
        dense = tensor.layout == torch.strided and tensor.numel()
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, trains) if dense else object()
        new = nn.Parameter(tensor.detach(), tensor.requires_grad) if trains else tensor.detach()
        parameters, buffers, _ = internals.module_tables(self)
        (parameters if trains else buffers)[name] = self._anatomy.tied.setdefault(key, new)

    def _start_pass(self, inputs: Any) -> None:
        """Called on the root. Each layer keeps the dtype, so that a call can be run again alone."""
        dtype = main_dtype(self, inputs)
        for layer in self.modules():
            vars(layer)["_dtype"] = dtype

    def _call_op(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        schema = internals.op_schema(op)
        name = schema.name.removeprefix("aten::")
        if name == "_assert_tensor_metadata":  # insists on the saved device and dtype
            return None
        args = [self._followed(argument.name, value) for argument, value in zip(schema.arguments, args)]
        kwargs = {key: self._followed(key, value) for key, value in kwargs.items()}
        if name == "_convolution":  # a trace's form, which fixes the cuDNN and TF32 flags of its day
            return torch.ops.aten.convolution.default(*args[:9])
        if name in ("tensor", "as_tensor") and not isinstance(args[0], torch.Tensor):
            dtype = kwargs["dtype"]  # may be TorchScript's number for one
            dtype = dtype if dtype is None else torch.ops.aten.empty([0], dtype=dtype).dtype
            return torch.tensor(args[0], dtype=dtype, device=kwargs["device"])
        if name == "_pack_padded_sequence":
            args[1] = args[1].cpu()
        # By their Python names, where their hidden dropout and cuDNN's eval mode are dealt with.
        if name in _RECURRENT:
            return internals.recurrent_function(name)(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            return F.scaled_dot_product_attention(*args, **kwargs)
        return op(*args, **kwargs)

    def _followed(self, name: str, value: Any) -> Any:
        if name == "dtype" and self._dtype and _DTYPE_CODES.get(value, value) == self._anatomy.saved_dtype:
            return self._dtype
        return value


def main_dtype(model: nn.Module, inputs: Any = None) -> torch.dtype:
    tensors = (*model.parameters(), *model.buffers(), *(t for _, t in trees.split(inputs)[1]))
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)


@cache
def named_like(base: type, qualified: str) -> type:
    """A subclass that reports show under the original layer's class name."""
    module, _, name = qualified.rpartition(".")
    return type(name, (base,), {"__module__": module})
