"""What the variables of an unbuilt model start from, learnt while the script's own call builds it.

To build it with a call of ours would use up seeds and move state, and so change what the script computes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from divergence.numerics.formats import Array
from divergence.sides.keras.cells import WeightCell
from divergence.sides.keras.keras3 import Layer
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.patching import patched


class FirstValues:
    """Make it before that call."""

    def __init__(self, structure: KerasStructure) -> None:
        self._api, self._backend = structure.api, structure.backend
        self._values: dict[int, tuple[Any, Array]] = {}  # by the id of their variable, which is kept alive
        self._twins: dict[int, tuple[Any, Any]] = {}
        self._failure: Exception | None = None
        for cell in (*structure.cells.values(), *structure.seed_cells().values()):
            self._note(cell)

    def _note(self, cell: WeightCell) -> None:
        held = cell.get()
        if held is not None and id(cell.variable) not in self._values and id(held) not in self._twins:
            with self._backend.eagerly():
                self._values[id(cell.variable)] = cell.variable, self._backend.to_array(held)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Each layer's are read between its build and its first call."""
        kind, name = self._api.build_step()
        build = getattr(kind, name)

        @functools.wraps(build)
        def build_and_note(layer: Layer, /, *args: Any, **kwargs: Any) -> None:
            build(layer, *args, **kwargs)
            try:
                for member in [] if self._api.is_building() else self._api.family(layer):
                    for cell in self._api.cells(member):
                        self._note(cell)
            except Exception as error:  # it must not reach the script
                self._failure = error

        with ExitStack() as stack:
            stack.enter_context(patched(kind, name, self._backend.untraced(build_and_note)))
            if self._backend.NAME == "tensorflow":
                from divergence.sides.keras import tensorflow_state

                stack.enter_context(tensorflow_state.twins_of_traced_variables(self._twins))
            yield

    def read(self, cell: WeightCell) -> Array:
        if self._failure:
            raise self._failure
        if id(cell.variable) in self._values:
            return self._values[id(cell.variable)][1]
        _, twin = self._twins.get(id(cell.get()), (None, cell.get()))
        return self._backend.to_array(twin)
