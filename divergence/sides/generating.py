"""A running language model as a side. Step 0 reads the prompt, and step k makes token k."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from divergence.sides.base import Pass, Prompting
from divergence.sides.live import LiveSide
from divergence.trace.generation import Generation
from divergence.trace.schema import Recording, flat_structure


class GeneratingSide(LiveSide):
    """Each step runs on this side's own cache, as its generation left that."""

    def generate(self, prompt: Recording, asked: Prompting) -> Generation:
        generation = self.runner.generate(prompt, asked)
        self._kept = asked.keep
        return generation

    def keep(self, prompt: Recording, asked: Prompting, steps: Collection[int]) -> None:
        """Make these steps ready to run. That may take the generation again."""
        if not set(steps) <= set(self._kept):
            self.generate(prompt, replace(asked, keep=tuple(steps)))

    def batch(self, step: int) -> Recording:
        return self.runner.generated_batch(step)

    def run(self, step: int, source: Recording | None, part: int = 0) -> Pass:
        number, recording = self.runner.record(step, self.batch(step))
        if self._stores_weight_hashes and not step:
            recording.entries += self.runner.fingerprints()
        return Pass(recording, self.info, self.runner, number)


def prompt_of(first_step: Recording, generation: Generation) -> Recording:
    """The prompt that a trace's generation began with."""
    entries = [entry for entry in first_step.role("batch") if entry.path in generation.arguments]
    named = [entry.path for entry in entries if not entry.path.isdigit()]
    return Recording(entries=entries, structure=flat_structure(len(entries) - len(named), named))
