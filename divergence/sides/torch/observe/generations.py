"""Sees the tokens that a script's own calls of `generate` pick."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from divergence.numerics import sketch
from divergence.sides.patching import patched
from divergence.sides.torch import tensors
from divergence.sides.torch.language.choices import Chooser, described, option
from divergence.trace.generation import Generation

if TYPE_CHECKING:
    from divergence.sides.torch.observe.observer import TorchObserver

MOST_TOKENS = 20_000  # in all; each takes about 500 bytes


def _checksum(sequences: Any) -> str:
    return sketch.checksum(tensors.to_array(sequences)) if isinstance(sequences, torch.Tensor) else ""


class Generations:
    """In a training, and past `MOST_TOKENS`, a generation has no scores, and goes to `summarise`."""

    def __init__(
        self,
        observer: TorchObserver,
        send: Callable[[Generation], None],
        summarise: Callable[[Generation], None],
    ) -> None:
        self._observer, self._send, self._summarise, self._room = observer, send, summarise, MOST_TOKENS

    def installed(self, library: Any) -> AbstractContextManager[None]:
        """`library` is the module of transformers that defines `generate`."""
        plain = library.GenerationMixin.generate
        position = list(inspect.signature(plain).parameters).index("logits_processor")

        @functools.wraps(plain)
        def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._observer.follows_generation(model):
                return plain(model, *args, **kwargs)
            if len(args) >= position or self._room <= 0 or self._observer.trains:
                result = plain(model, *args, **kwargs)
                with self._observer.own_work():
                    returned = _checksum(getattr(result, "sequences", result))
                    self._summarise(replace(described(model, (args, kwargs)), returned=returned))
                return result
            calls: list[tuple[int, int] | None] = []
            chooser = Chooser(self._room, on_step=lambda: calls.append(self._observer.last_call))
            processors = library.LogitsProcessorList([*(kwargs.get("logits_processor") or ()), chooser])
            result = plain(model, *args, **{**kwargs, "logits_processor": processors})
            with self._observer.own_work():
                self._note(model, chooser, (args, kwargs), getattr(result, "sequences", result), calls)
            return result

        return patched(library.GenerationMixin, "generate", generate)

    def _note(
        self, model: Any, chooser: Chooser, given: Any, sequences: Any, calls: list[tuple[int, int] | None]
    ) -> None:
        """A beam search or an assisted one has no one choice at each step, so only its result is kept."""
        has_choices = (
            chooser.is_in_step and chooser.step > 0 and (option(model, given[1], "num_beams") or 1) == 1
        )
        generation = chooser.generation(model, given, sequences) if has_choices else described(model, given)
        generation.calls = [call for call in calls if call]
        generation.returned = _checksum(sequences)
        self._room -= sum(map(len, generation.rows))
        self._send(generation)
