"""A running model as a side."""

from __future__ import annotations

from dataclasses import replace

from divergence.errors import ReplayError
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference, measure
from divergence.sides.base import Pass, Runner
from divergence.sides.real_results import add_real_results
from divergence.spec import Job
from divergence.terms import Slot
from divergence.trace.schema import Recording, Store


class LiveSide:
    """In a training, `companion` is a second runner that trains beside it as the rounding control.

    With `stores_weight_hashes`, a pass holds hashes of the weights, for a machine that cannot see them.
    """

    def __init__(self, runner: Runner, job: Job, store: Store, stores_weight_hashes: bool = False) -> None:
        self.runner, self.info = runner, runner.info()
        self.companion: Runner | None = None
        self._job, self._store, self._stores_weight_hashes = job, store, stores_weight_hashes

    def batch(self, step: int) -> Recording:
        return self.runner.batch(step)

    def run(self, step: int, source: Recording | None, part: int = 0) -> Pass:
        number, recording = self.runner.record(step, source or self.batch(step))
        if self._stores_weight_hashes:
            recording.entries += self.runner.fingerprints()
        elif self._job.training:
            recording.entries += self.runner.weights()
        return Pass(recording, self.info, self.runner, number)

    def run_beside(self, step: int, source: Recording | None, leader: Recording) -> Pass:
        """As `run`, but what lies between layers is only measured. `fill_in` gets it after all."""
        number, recording = self.runner.record(step, source or self.batch(step), leader)
        return Pass(recording, self.info, self.runner, number, is_light=True)

    def add_real_results(self, done: Pass, side: str) -> None:
        add_real_results(done, self._job, self._store, side)

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        if not self._job.training:  # there, the companion is the control
            add_control(done, step, everywhere)

    def end_step(self, step: int, done: Pass) -> None:
        if not self._job.training:
            return
        noisy = self._train_companion(step, done)
        exact = self.runner.weights() if noisy else []
        done.recording.optimizer, updates = self.runner.update(done.number, check=True)
        done.recording.entries += updates
        if noisy:
            ours = {entry.slot: entry.tensor for entry in exact + updates}
            for entry in noisy.role("state", "update"):
                if entry.slot in ours:
                    entry.own_error = measure(
                        self._store.get(ours[entry.slot]), self._store.get(entry.tensor)
                    )
            _note_control(done.recording, noisy)

    def _train_companion(self, step: int, done: Pass) -> Recording | None:
        """The control's step, with its weights and updates. A control that fails once is given up."""
        moved = self.companion and _controlled(self.companion, done, step, self._stores_weight_hashes)
        if not (self.companion and moved):
            self.companion = None
            return None
        number, noisy = moved
        noisy.entries += self.companion.weights() + self.companion.update(number, check=False)[1]
        return noisy


def fill_in(done: Pass, step: int) -> None:
    """If some tensors of a pass were only measured, run it again and store them.

    Their figures stay those of the first run, which belong with its results.
    """
    if done.runner is None or not done.is_light:
        return
    done.number, again = done.runner.record(step, done.recording)
    stored, done.is_light = again.slots(), False
    for entry in done.recording.entries:
        if entry.tensor.measured and entry.slot in stored:
            entry.tensor = replace(stored[entry.slot].tensor, measured=entry.tensor.measured)


def add_control(done: Pass, step: int, everywhere: bool) -> None:
    """Run the rounding control of a pass that no optimizer follows."""
    if done.runner and (moved := _controlled(done.runner, done, step, everywhere)):
        _note_control(done.recording, moved[1])


def _controlled(runner: Runner, done: Pass, step: int, everywhere: bool) -> tuple[int, Recording] | None:
    try:
        return runner.control(step, done.recording, done.noise_dtype, everywhere)
    except ReplayError as error:
        done.recording.notes.append(f"No rounding control could be run on {done.info.spec}: {error}.")
        return None


def _note_control(recording: Recording, noisy: Recording) -> None:
    moved: dict[Slot, Difference | None] = {}
    for entry in noisy.entries:
        first = noisy.first_of(entry)
        moved[entry.slot] = entry.own_error or first.own_error
    recording.control_loss = noisy.loss
    for entry in recording.entries:
        difference = moved.get(entry.slot)
        if difference and not difference.mismatched and not difference.nonfinite:
            entry.control = Limit(*(float(f"{bound:.2g}") for bound in Limit.of_noise(difference).bounds))
