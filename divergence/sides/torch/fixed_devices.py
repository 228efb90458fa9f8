"""Lets a model run on a side although its code was written with another device in mind."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from divergence.sides.torch import internals
from divergence.sides.torch.subject import Cell, Placement, Subject, convert

_NO_ACCELERATOR = ("cpu", "meta")
_ABOUT_DEVICES = re.compile(
    "same device|two devices|different device|Input type|device type|not compiled with|NVIDIA driver|"
    "expected device|is on cpu|on the expected device|to be on",
    re.I,
)


def require_device(outputs: Iterable[torch.Tensor], device: torch.device) -> None:
    """A model that moves itself to a GPU would otherwise run there on both sides."""
    for output in outputs:
        if output.device.type not in (device.type, *_NO_ACCELERATOR):
            raise RuntimeError(f"its code moved the work to a different device, {output.device}")


def is_about_devices(error: BaseException | None) -> bool:
    return bool(_ABOUT_DEVICES.search(str(error)))


class _Redirected(TorchFunctionMode):
    """What the code sends to any accelerator goes to this device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _redirected(self, value: Any) -> Any:
        is_index = isinstance(value, int) and not isinstance(value, bool)
        is_named = isinstance(value, torch.device | str) and torch.device(value).type not in _NO_ACCELERATOR
        return self._device if is_index or is_named else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func is torch.Tensor.type and len(args) > 1 and getattr(args[1], "is_cuda", False):
            return args[0].to(self._device, args[1].dtype)
        if func is torch.Tensor.to:
            args = (args[0], *map(self._redirected, args[1:]))
        if "device" in kwargs:
            kwargs["device"] = self._redirected(kwargs["device"])
        return func(*args, **kwargs)


@dataclass(frozen=True)
class DeviceWorkarounds:
    """With none, the model gets what `model.to(device)` gives it."""

    moves_attributes: bool = False  # tensors in plain attributes, which `.to` leaves on the host
    redirects: bool = False

    def notes(self, device: torch.device) -> list[str]:
        notes = []
        if self.moves_attributes:
            notes.append(
                f"The model fails after a plain .to({device.type!r}), so the tensors in its attributes were "
                "moved too. Register them as buffers."
            )
        if self.redirects:
            notes.append(f"The model's code names another device. Its tensors were sent to {device} instead.")
        return notes

    def applied(self, device: torch.device) -> AbstractContextManager[Any]:
        return _Redirected(device) if self.redirects else nullcontext()

    def stays_on_host(self, subject: Subject, cell: Cell, tensor: torch.Tensor) -> bool:
        is_moved = isinstance(tensor, nn.Parameter) or internals.is_buffer(
            subject.layers[cell.layer], cell.path
        )
        loaded = subject.loaded_devices.get(cell.name, tensor.device)
        return not (is_moved or self.moves_attributes) and tensor.is_cpu and loaded.type == "cpu"

    def placed(self, subject: Subject, state: Placement, device: torch.device) -> Placement:
        """As new leaves where they have to move."""
        moving = {
            cell: tensor
            for cell, tensor in state.items()
            if tensor.device != device and not self.stays_on_host(subject, cell, tensor)
        }
        return {**state, **convert(moving, lambda tensor: tensor.to(device))}


ALL_CONCESSIONS = (
    DeviceWorkarounds(True, False),
    DeviceWorkarounds(False, True),
    DeviceWorkarounds(True, True),
)


def with_lengths_as_lists(ctc_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Plain `ctc_loss` reads lengths that are on the host. Under a dispatch mode, it would refuse them."""

    def run(log_probs: torch.Tensor, targets: torch.Tensor, *rest: Any, **named: Any) -> Any:
        lengths = rest[:2]
        if log_probs.is_cpu or not any(isinstance(each, torch.Tensor) and each.is_cpu for each in lengths):
            return ctc_loss(log_probs, targets, *rest, **named)
        lists = [torch.as_tensor(each).reshape(-1).tolist() for each in lengths]
        return ctc_loss(log_probs, targets.to(log_probs.device), *lists, *rest[2:], **named)

    return run
