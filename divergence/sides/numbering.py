"""Gives each call of a model the step that the user would, and says which calls to record."""

from __future__ import annotations

import weakref
from collections import Counter

from divergence.spec import Watchlist
from divergence.trace.schema import Key

FOLLOWED_CALLS, FOLLOWED_STEPS = 32, 4  # by layer, without --steps: in all, and of a training
MOST_IN_FULL = 8
CALLS_IN_A_STEP = {False: 32, True: 256}  # without gradients, as in validation, and with them


class Numbering:
    """A step is one optimizer step. Until there is an optimizer, it is one call of the first model."""

    def __init__(self, wanted: Watchlist) -> None:
        self._wanted = wanted
        self.trains = False
        self.step, self.first = 0, wanted.first_step
        self.left = 0  # calls that could not be seen at all
        self._first_model: weakref.ref[object] | None = None
        self._step_is_over = False
        self._recorded = self._parts = 0
        self._in_step: Counter[bool] = Counter()
        self._keys: list[Key] = []  # given out before there was an optimizer
        self._kinds_in_full: set[object] = set()

    def start_training(self, step: int) -> dict[Key, Key]:
        """`step` is where a resumed optimizer stands. Gives new keys for the calls that came before."""
        self.trains, self.step, self.first = True, step, max(self._wanted.first_step, step)
        self._parts, self._recorded, self._step_is_over = self._recorded, 0, False
        self._in_step.clear()
        return {key: Key(step=step, part=part) for part, key in enumerate(self._keys)}

    def optimizer_stepped(self) -> None:
        self._step_is_over = True

    def next_call(self, model: object, with_gradients: bool) -> Key | None:
        """The step of a call and its place among that step's recorded calls. None if it is not recorded."""
        is_first_again = self._first_model is not None and self._first_model() is model
        if self._step_is_over or (is_first_again and not self.trains):
            self.step, self._parts, self._step_is_over = self.step + 1, 0, False
            self._in_step.clear()
        self._first_model = self._first_model or weakref.ref(model)
        if self.step < self.first:
            return None
        if self.is_done or self._in_step[with_gradients] >= CALLS_IN_A_STEP[with_gradients]:
            return None
        self._in_step[with_gradients] += 1
        self._recorded, self._parts = self._recorded + 1, self._parts + 1
        key = Key(step=self.step, part=self._parts - 1)
        self._keys += [] if self.trains else [key]
        return key

    def keeps_in_full(self, key: Key, kind: object) -> bool:
        """By default, the first call of each kind: a warm-up or a validation must not take the only place."""
        if self._wanted.full_step is not None:
            is_due, kind = key.step == self._wanted.full_step, key
        else:
            is_due = not self.trains or key.step == self.first
        if not is_due or kind in self._kinds_in_full or len(self._kinds_in_full) >= MOST_IN_FULL:
            return False
        self._kinds_in_full.add(kind)
        return True

    @property
    def is_done(self) -> bool:
        if self.step <= (self._wanted.full_step or -1):
            return False
        if self._wanted.steps is not None:
            return self.step >= self.first + self._wanted.steps
        return self._recorded >= FOLLOWED_CALLS or (self.trains and self.step >= self.first + FOLLOWED_STEPS)
