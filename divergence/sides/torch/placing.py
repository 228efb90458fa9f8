"""Makes one side's state from the model's: in its dtype and layout, and with the control's noise."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from divergence.sides.torch import environment, resting, tensors
from divergence.sides.torch.language import library
from divergence.sides.torch.on_demand import Change, OnDemand
from divergence.sides.torch.replay.rounding_noise import RoundingNoise
from divergence.sides.torch.subject import Placement, Subject, cast, convert, onto
from divergence.spec import Job, SideSpec

LARGE_MODEL = 1 << 29  # bytes of weights


class Placer:
    """`is_watched_throughout` says that no part runs compiled or quantised, which needs real weights."""

    def __init__(self, subject: Subject, side: SideSpec, job: Job, is_watched_throughout: bool) -> None:
        self._layers, self._side, self._device = subject.layers, side, environment.require(side)
        size = sum(t.numel() * t.element_size() for t in subject.model.parameters())
        is_one_forward_pass = not (job.backward or job.generate)
        is_plain = is_watched_throughout and not any(isinstance(m, nn.RNNBase) for m in self._layers.values())
        is_in_place = side.device_type == "cpu" and not side.get("layout")
        self._saves_memory = size >= LARGE_MODEL and is_one_forward_pass and is_plain and is_in_place

    def _changed(self, tensor: torch.Tensor, change: Change, dtype: torch.dtype) -> torch.Tensor:
        is_matrix = isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and tensors.is_dense(tensor)
        is_due = self._saves_memory and is_matrix and tensor.is_cpu and tensor.is_contiguous()
        return OnDemand(tensor, change, dtype) if is_due else change(tensor)

    def _copied(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True) if resting.can_rest(tensor, self._device) else tensor.clone()

    def _kept_wide(self, placement: Placement, dtype: str | None) -> set[int]:
        """The tensors, by id, that a cast to `dtype` leaves in float32."""
        names = library.kept_in_float32(self._layers, dtype)
        return {id(tensor) for cell, tensor in placement.items() if cell.name in names}

    def onto_side(self, loaded: Placement, is_private: bool) -> Placement:
        """It rests on the host if it can. Unless it `is_private`, it may share the model's memory."""
        kept = self._kept_wide(loaded, self._side.get("dtype"))

        def place(tensor: torch.Tensor) -> torch.Tensor:
            side = self._side.changed("dtype", "float32") if id(tensor) in kept else self._side
            dtype = _after_cast(tensor, side.get("dtype"))
            is_shared = tensor.device == self._device and dtype == tensor.dtype and not is_private
            if not is_shared and (
                resting.can_rest(tensor, self._device) or not isinstance(tensor, nn.Parameter)
            ):
                side = replace(side, device="cpu")
            if dtype != tensor.dtype and not is_private:
                return self._changed(tensor, partial(onto, side=side), dtype)
            return onto(tensor.to(side.device, copy=is_private), side)

        return convert(loaded, place)

    def rounded_through(self, placement: Placement, dtype: str | None) -> Placement:
        """New leaves in the same dtypes, with the values that a side in `dtype` has."""
        kept = self._kept_wide(placement, dtype)

        def rounded(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in kept or _after_cast(tensor, dtype) == tensor.dtype:
                return tensor
            return self._changed(tensor, lambda t: cast(t, dtype).to(t.dtype), tensor.dtype)

        return convert(placement, rounded)

    def jittered(self, placement: Placement, noise: RoundingNoise, dtype: str | None) -> Placement:
        if not self._saves_memory:
            return convert(placement, lambda tensor: noise.jitter(self._copied(tensor)))
        # Each reading of a weight must give the same values.
        return convert(
            placement,
            lambda t: self._changed(t, lambda w: RoundingNoise(dtype, 0).jitter(w.clone()), t.dtype),
        )


def _after_cast(tensor: torch.Tensor, dtype: str | None) -> torch.dtype:
    return cast(torch.empty(0, dtype=tensor.dtype), dtype).dtype if tensors.is_float(tensor) else tensor.dtype
