"""The losses that one layer call adds, by `add_loss` or an activity regulariser, as outputs of that call."""

from __future__ import annotations

from typing import NamedTuple

from divergence.sides.keras.keras3 import Keras3, Layer
from divergence.sides.keras.values import Tensors
from divergence.terms import ADDED_LOSS


class LossPlace(NamedTuple):
    """Where Keras keeps a loss: in the list of the layer that added it."""

    layer: Layer
    position: int


class AddedLosses:
    """Make it before the call. The losses of a layer's parts are its own too, as in `layer.losses`."""

    def __init__(self, api: Keras3, layer: Layer) -> None:
        self._api = api
        self._counts_before = [(member, len(api.added_losses(member))) for member in api.family(layer)]
        # Each back end loops in its own way, and on some a loss cannot leave the loop.
        self._in_loops = api.looped_parts(layer)

    def _all_places(self) -> list[LossPlace]:
        return [
            LossPlace(member, position)
            for member, count in self._counts_before
            for position in range(count, len(self._api.added_losses(member)))
            if self._api.backend.is_tensor(self._api.added_losses(member)[position])
        ]

    def _is_readable(self, place: LossPlace) -> bool:
        tensor = self._api.added_losses(place.layer)[place.position]
        return id(place.layer) not in self._in_loops and self._api.backend.is_concrete(tensor)

    def places(self) -> dict[str, LossPlace]:
        """Those that have been added since, by their paths among the call's outputs."""
        readable = filter(self._is_readable, self._all_places())
        return {f"{ADDED_LOSS}{number}": place for number, place in enumerate(readable)}

    def has_unreadable(self) -> bool:
        return not all(map(self._is_readable, self._all_places()))

    def tensors(self) -> Tensors:
        return {path: self._api.added_losses(layer)[n] for path, (layer, n) in self.places().items()}

    def replace(self, tensors: Tensors) -> None:
        """Make these what Keras, and the code that reads `losses`, goes on with."""
        for path, (layer, position) in self.places().items():
            self._api.added_losses(layer)[position] = tensors[path]
