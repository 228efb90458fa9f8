"""Makes the summary of every call and optimizer step of a Keras script, from what the script itself got."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from divergence.numerics.formats import DTYPES, Array, format_of
from divergence.numerics.summary import Rows
from divergence.sides.keras import values
from divergence.sides.keras.keras3 import Keras3
from divergence.sides.keras.training import options_of
from divergence.sides.summaries import Steps, of_arrays, of_arrays_by_row, of_named_arrays
from divergence.trace.schema import Stored
from divergence.trace.summaries import CallSummary, LossSummary, UpdateSummary


class KerasStepSummariser:
    def __init__(self, api: Keras3, steps: Steps) -> None:
        self._api, self._steps = api, steps
        self._rows = Rows(0, 0)  # of the latest call
        self._has_stepped: set[tuple[int, ...]] = set()  # the ids of the variables of each optimizer that has

    def _arrays(self, structure: Any) -> dict[str, Array]:
        _, tensors, others = values.split(self._api, structure)
        arrays = {
            path: Array.of(part)
            for path, part in others
            if isinstance(part, np.ndarray) and part.dtype.name in DTYPES
        }
        return arrays | {
            path: values.read(self._api.backend, path, tensor) for path, tensor in tensors.items()
        }

    def _variables(self, variables: Sequence[Any]) -> Stored | None:
        arrays = (self._api.backend.to_array(self._api.value(variable)) for variable in variables)
        floats = [array for array in arrays if format_of(array.dtype)]
        return of_arrays(floats) if floats else None

    def before_call(
        self, model: Any, x: Any, training: bool, by_layer: bool, targets: Any = None
    ) -> CallSummary:
        """Only a step of `fit` has `targets` while in training. A script's own gradients are not seen."""
        with_gradients, arrays = training and targets is not None, self._arrays(x)
        call = CallSummary(
            type(model).__name__, "", with_gradients, by_layer, training, {}, inputs=of_named_arrays(arrays)
        )
        self._rows = self._steps.next_rows(call)
        call.inputs_by_row = of_arrays_by_row(arrays, self._rows)
        self._steps.current.calls.append(call)
        if given := self._arrays(targets):
            self._steps.current.losses.append(
                LossSummary("the loss", training, by_layer, targets=of_named_arrays(given))
            )
        return call

    def after_call(self, call: CallSummary, result: Any) -> None:
        arrays = self._arrays(result)
        call.outputs, call.outputs_by_row = of_named_arrays(arrays), of_arrays_by_row(arrays, self._rows)

    def before_step(self, name: str, optimizer: Any, trained: Sequence[Any]) -> UpdateSummary:
        update = UpdateSummary(name, options_of(optimizer))
        if (ids := tuple(map(id, trained))) not in self._has_stepped:
            self._has_stepped.add(ids)
            update.weights_before = self._variables(trained)
        return update

    def after_step(self, update: UpdateSummary, trained: Sequence[Any], others: Sequence[Any] = ()) -> None:
        update.weights, update.buffers = self._variables(trained), self._variables(others)
        self._steps.current.updates.append(update)
