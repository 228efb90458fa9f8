"""What a side is, and what it may be able to do. Nothing here knows a framework."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from divergence.numerics.formats import Array
from divergence.sides.matching import Pairing
from divergence.spec import Switches, Tolerance, Variant
from divergence.terms import CallKey, Slot
from divergence.trace import traits
from divergence.trace.generation import Generation
from divergence.trace.schema import Call, Diagnosis, Entry, Graph, Inner, Key, Recording, SideInfo, Unchecked
from divergence.trace.summaries import StepSummary

Numbered = tuple[int, Recording]  # a pass: the number by which its runner knows it, and what it left


class Trial(NamedTuple):
    """A pass after some lines of Python. Its entries hold their errors against another side's."""

    recording: Recording
    failed_in: str | None  # the layer that raised, if one did


@dataclass(frozen=True)
class Prompting:
    """How to generate."""

    forced: list[list[int]] | None  # each row's tokens, whatever this side would pick
    keep: tuple[int, ...] = ()  # the steps that may be run again, watched
    whole: bool = False  # those run the encoder too, and give every position's logits


class Runner(Protocol):
    """Runs one side's model. Its methods take and give plain data, so it can live in another process.

    A pass can be named by its number until the runner starts another step.
    """

    def info(self) -> SideInfo: ...

    def about(self) -> tuple[str, str, list[str]]:
        """The model and the batch in words, and what was changed on loading them."""

    def batch(self, step: int) -> Recording:
        """This side's own batch and targets for a step, before any cast."""

    def generate(self, prompt: Recording, asked: Prompting) -> Generation:
        """Make the job's tokens greedily, unwatched."""

    def generated_batch(self, step: int) -> Recording:
        """What the model was given at a step that the latest generation kept."""

    def weights(self, names: Collection[str] | None = None, as_loaded: bool = False) -> list[Entry]:
        """The state in full."""

    def fingerprints(self) -> list[Entry]:
        """The state as hashes and sketches."""

    def adopt(self, weights: list[Entry]) -> None:
        """Take another side's state in place of the one that was loaded here."""

    def imitate(self, recording: Recording, freeze: bool) -> None:
        """Give each layer its mode in a trace. With `freeze`, train only the parameters that it trained."""

    def reset(self) -> None:
        """Go back to before the first training step."""

    def overflowed(self) -> list[tuple[str, str]]:
        """The state that the side's cast turned into inf, as layer and name."""

    def size(self, source: Recording, measure: bool) -> int:
        """The bytes of one recording: a generous guess, or measured by a forward pass."""

    def record(self, step: int, source: Recording, leader: Recording | None = None) -> Numbered:
        """Start a step: run free on the source's batch, upstream gradient and draws.

        With a `leader`, the tensors between layers are measured against its own, and not stored.
        """

    def control(self, step: int, free: Recording, dtype: str | None, everywhere: bool) -> Numbered:
        """Run the step of `free` with the rounding noise of `dtype`, and measure how far that moves it.

        It measures the step's results, or every tensor. In a training, the noise stays in the weights.
        """

    def follow(
        self, step: int, leader: Recording, tolerance: Tolerance | None, through: str | None
    ) -> Numbered:
        """Run guided by the leader: on its state if it holds that, else on this side's, rounded `through`."""

    def match(self, source: Recording, pairing: Pairing) -> Recording:
        """Run forward on the source's batch and draws, guided by a model of another form."""

    def optimisation_fault(self, number: int) -> Inner | None:
        """Where a pass that differs from its unwatched run first does so, if a runtime's optimiser is why."""

    def update(self, number: int, check: bool) -> tuple[dict[str, str], list[Entry]]:
        """Take the optimizer's step for a pass. Gives its options, and the updates."""

    def unwatched(self, number: int, backward: bool) -> dict[Slot, Array]:
        """A pass's outputs with nothing attached, and its parameters' gradients if those could differ.

        Without `backward`, it runs with no gradients at all, as inference does.
        """

    def repair(self, number: int, slots: Collection[Slot], backward: bool) -> list[Entry]:
        """Run free with a guided pass's error at `slots` taken out; measure outputs and gradients."""

    def try_lines(self, number: int, lines: list[str], right: Recording, backward: bool) -> Trial:
        """Run a pass again after `lines` have changed the model, and measure it against `right`."""

    def replay(self, number: int, key: CallKey, variant: Variant, backward: bool) -> dict[Slot, Array]:
        """What one call's own code makes, run again alone. Raises ReplayError if it cannot be."""

    def inspect(self, number: int, key: CallKey, variant: Variant, backward: bool, rerun: bool) -> Diagnosis:
        """Test each op of one call's pass against float64 or, with `rerun`, against itself."""

    def uncompiled(self, number: int) -> Numbered:
        """A pass again with nothing compiled, so that its inner calls can be replayed. Raises ReplayError."""

    def graph(self, number: int, key: CallKey, variant: Variant) -> Graph | None:
        """The ops of one call's forward pass, if they are few enough for a bug report."""

    def switches(self, call: Call) -> Switches:
        """The settings that could have a bearing on a call, the cheapest to live with first."""

    def steadying_switches(self) -> Switches:
        """The settings that may make this side repeat exactly, the mildest first."""

    def seconds(self, source: Recording) -> float:
        """The wall time of one unwatched pass."""

    def lacking_determinism(self, source: Recording) -> list[str]:
        """The ops that have no deterministic version on this side."""


@dataclass
class Pass:
    """One step as one side ran it. With no `runner`, the recording is all that there is."""

    recording: Recording
    info: SideInfo
    runner: Runner | None = None
    number: int = 0
    absorbed: frozenset[CallKey] = frozenset()  # calls that the other side runs inside a fused kernel
    is_partial: bool = False  # it is meant to have no values for some tensors
    is_light: bool = False  # the tensors between its layers were only measured, and not stored

    def replay(self, key: CallKey, backward: bool, variant: Variant | None = None) -> dict[Slot, Array]:
        assert self.runner is not None
        return self.runner.replay(
            self.number, key, replace(variant or Variant(), absorbed=self.absorbed), backward
        )

    def inspect(
        self, key: CallKey, backward: bool, variant: Variant | None = None, rerun: bool = False
    ) -> Diagnosis:
        assert self.runner is not None
        return self.runner.inspect(
            self.number, key, replace(variant or Variant(), absorbed=self.absorbed), backward, rerun
        )

    @property
    def noise_dtype(self) -> str | None:
        return traits.noise_dtype(self.info, self.recording.calls)

    def as_noisy_as(self, dtype: str | None) -> Pass:
        """For a rounding control that stands for another side's arithmetic too."""
        return replace(self, info=replace(self.info, dtype=dtype))

    @property
    def can_lead(self) -> bool:
        """Whether it holds the tensors that another side needs to follow it."""
        return self.is_partial or all(entry.tensor.ref for entry in self.recording.role("input", "output"))


class Receiver(Protocol):
    """Is told what an observer of the user's own code sees."""

    def describe(self, side: SideInfo) -> None: ...

    def take(self, key: Key, recording: Recording, in_full: bool) -> None:
        """One call of a model. A call in full comes again as it grows."""

    def configured(self, configuration: dict[str, dict[str, str]]) -> None:
        """More of `SideInfo.configuration`."""

    def generated(self, generation: Generation) -> None: ...

    def summarised(self, step: StepSummary) -> None: ...

    def renumber(self, keys: dict[Key, Key]) -> None:
        """The calls so far were numbered as steps, and have turned out to precede a training."""

    def end(self, models: list[str], calls_left: int, gaps: list[Unchecked], resumed: bool) -> None: ...

    def finish(self, runners: Mapping[Key, Runner]) -> None:
        """The code is done. Each runner holds the call of its key as pass 0."""


class Judged(Protocol):
    """What a comparison needs of a side whose passes it is handed."""

    info: SideInfo

    def add_control(self, step: int, done: Pass, everywhere: bool) -> None:
        """If the side can run a rounding control, note on the pass's entries how far that moves them."""


class Side(Judged, Protocol):
    """One of the two things that are compared: a running model, or a trace."""

    def batch(self, step: int) -> Recording | None:
        """What another side needs to run the same step, if this side has it."""

    def run(self, step: int, source: Recording | None, part: int = 0) -> Pass: ...

    def add_real_results(self, done: Pass, side: str) -> None:
        """If the side can run unwatched, add what it then gives to the pass. `side` is its name in notes."""

    def end_step(self, step: int, done: Pass) -> None:
        """In a training, take the optimizer's step and add it to the pass."""
