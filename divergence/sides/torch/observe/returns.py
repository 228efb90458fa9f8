"""Sees what a model's method returns when the script entered it directly, as in `model.forward(x)`.

We learn of such a method only once it calls a layer. It is running by then, so only a profile function can
see it end. Patching every class beforehand would change what TorchScript and the compiler read.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn


def _running_method(owner: nn.Module) -> FrameType | None:
    """The outermost `forward` of `owner` on the stack, or else its innermost method."""
    names = set(dir(type(owner)))
    frames = [
        frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_argcount
        and frame.f_code.co_name in names
        and frame.f_locals.get(frame.f_code.co_varnames[0]) is owner
    ]
    forwards = [frame for frame in frames if frame.f_code.co_name == "forward"]
    return forwards[-1] if forwards else next(iter(frames), None)


class ReturnWatch:
    def __init__(self) -> None:
        self._installed: Callable[..., None] | None = None

    def start(self, owner: nn.Module, then: Callable[[str, Any], None]) -> None:
        """Call `then(name, result)` when the running method of `owner` returns, unless stopped before."""
        method = _running_method(owner)
        if method is None or sys.getprofile() is not None:
            return

        def profile(frame: FrameType, event: str, result: Any) -> None:
            if frame is method and event == "return":
                self.stop()
                then(frame.f_code.co_name, result)

        self._installed = torch.compiler.disable(profile) if "torch._dynamo" in sys.modules else profile
        sys.setprofile(self._installed)

    def stop(self) -> None:
        if self._installed and sys.getprofile() is self._installed:
            sys.setprofile(None)
            self._installed = None
