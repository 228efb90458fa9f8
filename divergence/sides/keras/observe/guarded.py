"""Runs a script's Keras model again so that the script cannot tell, or refuses to."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from divergence.errors import ReplayError
from divergence.numerics.measure import same_bits
from divergence.sides.keras.observe.reach import Reach, contents_of
from divergence.sides.keras.program import KerasProgram
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.taped.program import Ran, Rerun, Run, Values
from divergence.sides.taped.tape import Tape

_LARGEST_ARRAY = 1 << 26  # bytes; a larger one is taken for a table that nothing writes to
_ABSENT = object()


class GuardedProgram(KerasProgram):
    """Whatever the user's code changes in a pass is put back. With an `obstacle`, it must not be run."""

    def __init__(self, structure: KerasStructure, name: str, weights: Values) -> None:
        super().__init__(structure, name, weights)
        reach = Reach(structure, structure.api.family(structure.model))
        self.obstacle, self._user_code = reach.obstacle, reach.user_code
        cells = *structure.cells.values(), *structure.seeds.values(), *self._api.bystanders(structure.model)
        self._own_variables = {id(cell.variable) for cell in cells}

    def run(self, tape: Tape, run: Run) -> Ran:
        with self._changes_undone():
            return super().run(tape, run)

    def replay(self, plan: Any, rerun: Rerun) -> tuple[Values, Values]:
        with self._changes_undone():
            return super().replay(plan, rerun)

    @contextmanager
    def _changes_undone(self) -> Iterator[None]:
        reach = Reach(self._structure, self._user_code)  # the script may since have opened a file
        if obstacle := self.obstacle or reach.obstacle:
            raise ReplayError(f"it is not run again, since {obstacle}")
        with ExitStack() as stack:
            for namespace, name in reach.global_names:
                stack.callback(_put_global_back, namespace, name, namespace.get(name, _ABSENT))
            for each in reach.objects:
                stack.callback(_put_attributes_back, each, dict(vars(each)))
            for rewind in filter(None, map(self._rewinder, reach.data)):
                stack.callback(rewind)
            yield

    def _rewinder(self, value: Any) -> Callable[[], object] | None:
        """A function that puts the value back as it is now, if it can change."""
        if isinstance(value, CellType):
            return partial(setattr, value, "cell_contents", *held) if (held := contents_of(value)) else None
        if isinstance(value, dict):
            return partial(_put_mapping_back, value, dict(value))
        if isinstance(value, list | set | deque):
            return partial(_put_items_back, value, list(value))
        if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
            return partial(np.copyto, value, value.copy())
        if isinstance(value, np.random.Generator):
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return partial(value.set_state, value.get_state())
        if isinstance(value, random.Random):
            return partial(value.setstate, value.getstate())
        return self._tensor_rewinder(value)

    def _tensor_rewinder(self, value: Any) -> Callable[[], object] | None:
        """A pass itself puts back the model's variables, and all of TensorFlow's."""
        api, backend = self._api, self._backend
        if backend.NAME == "torch" and backend.is_tensor(value):
            return partial(value.data.copy_, value.detach().clone())
        if backend.NAME == "tensorflow" or not api.is_variable(value):
            return None
        if id(value) in self._own_variables:
            return None
        before = backend.to_array(api.value(value))

        def rewind() -> None:
            if not same_bits(before, backend.to_array(api.value(value))):
                value.assign(backend.from_array(before))

        return rewind


def _put_global_back(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _put_attributes_back(holder: Any, before: dict[str, Any]) -> None:
    if not isinstance(holder, type):
        _put_mapping_back(vars(holder), before)
        return
    for name in vars(holder).keys() - before.keys():
        delattr(holder, name)
    for name, value in before.items():
        if vars(holder).get(name, _ABSENT) is not value:
            setattr(holder, name, value)


def _put_mapping_back(mapping: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    for key, value in before.items():
        if mapping.get(key, _ABSENT) is not value:
            mapping[key] = value


def _put_items_back(held: Any, before: list[Any]) -> None:
    if len(held) == len(before) and all(now is then for now, then in zip(held, before)):
        return
    if isinstance(held, list):
        held[:] = before
    else:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(before)
