"""The outcome of a comparison: all that any report needs. Field names are part of the file format."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from divergence.fixes import Fix
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.numerics.pattern import Pattern
from divergence.numerics.ulp import Ulp
from divergence.reasons import DEPENDS_ON, MEANINGS, Reason
from divergence.terms import Cause, Phase, Role, RowStatus, Verdict
from divergence.trace.generation import Parting
from divergence.trace.schema import Experiment, Graph, Header, Op, Stored, Unchecked


@dataclass(frozen=True)
class Cost:
    """The free-running error before and after one finding is repaired."""

    # "outputs" (the worst of them), or "gradients" (the parameter gradient that gains most).
    # For two models it is "alone": `before` is then the outputs' error with no other difference.
    of: str
    before: float
    after: float


@dataclass(frozen=True)
class Excluded:
    """The nodes of a quantised ONNX file that were run in floating point, and the worst output's error."""

    layers: list[str]
    before: float
    after: float


@dataclass
class Finding:
    layer: str
    call: int
    phase: Phase  # the JSON report's "pass"
    reason: Reason
    step: int = 0
    rank: int = 0
    ranks: list[int] = field(default_factory=list)  # all that it shows on, where shards were put together
    part: int = 0  # which of a script's calls in that step
    model: str = ""  # which of a script's models
    side: int | None = None
    confirmed: bool = False
    type: str = ""  # the layer's class
    source: str | None = None  # "file.py:12: code"
    script_line: str | None = None  # the user's own line that called the model
    agreed_until: str | None = None  # for other inputs: the line of the call before, which agreed
    tensor: str = ""  # which of the layer's tensors, in words
    detail: str = ""  # the evidence for the cause, as one sentence without its full stop
    difference: Difference | None = None  # side 1 against side 0, both on the same inputs
    against_float64: bool = False  # from two traces: `difference` and `pattern` are `side` against float64
    limit: Limit | None = None
    errors: tuple[float | None, float | None] = (None, None)  # each side's distance from float64
    pattern: Pattern | None = None
    op: Op | None = None
    counterpart: str | None = None  # with two models: the second one's layer or node
    stretch: list[str] = field(default_factory=list)  # earlier layers with no counterpart, where it may lie
    excluded: Excluded | None = None
    stage: str | None = None  # of a compiler or an export, that brings it
    graph: Graph | None = None  # the layer's ops, if it is wrong only when compiled
    experiments: list[Experiment] = field(default_factory=list)
    format: str | None = None  # the narrow dtype, or the scheme of a quantisation
    layers: list[str] = field(default_factory=list)
    quantised: dict[str, str] = field(default_factory=dict)  # the format of each class of layer that is
    cost: Cost | None = None
    fix: Fix | None = None
    operands: dict[str, Stored] = field(default_factory=dict)  # the layer's inputs and weights
    allowed: bool = False
    order: float = 0.0  # when it happened, within its pass
    slots: list[tuple[str, int, Role, str]] = field(default_factory=list)  # the tensors that are wrong
    # These follow from the reason.
    cause: Cause = field(init=False)
    setting: str | None = field(init=False, default=None)  # the one that explains all of `layers`
    depends_on: str | None = field(init=False, default=None)  # "rows", "padding" or "cache"
    unsaved: bool = field(init=False, default=False)  # about state that no checkpoint holds

    def __post_init__(self) -> None:
        meaning = MEANINGS[self.reason]
        self.cause = meaning.cause
        self.setting = meaning.setting and meaning.setting.format(self.format)
        self.depends_on = DEPENDS_ON.get(self.reason)
        self.unsaved = self.reason == "unsaved_weights"


@dataclass(frozen=True)
class Row:
    """One layer call in one pass. Errors are relative L2, the largest over the call's results."""

    layer: str
    call: int
    phase: Phase
    type: str
    status: RowStatus
    built_up: float | None = None  # both sides running free
    own: float | None = None  # both sides on the same inputs
    limit: float | None = None
    ulp: Ulp | None = None  # of the built-up error, in the forward pass


@dataclass(frozen=True)
class Effect:
    """One of the model's outputs, with both sides running free."""

    name: str
    difference: Difference
    changed: int | None = None  # predictions that differ
    predictions: int | None = None


@dataclass(frozen=True)
class Curves:
    """Two trainings, step by step. The control is one of them again, with rounding noise in every op."""

    steps: list[int] = field(default_factory=list)
    losses: tuple[list[float | None], list[float | None]] = field(default_factory=lambda: ([], []))
    loss_gap: list[float | None] = field(default_factory=list)
    weight_gap: list[float | None] = field(default_factory=list)
    control_loss_gap: list[float | None] = field(default_factory=list)
    control_weight_gap: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Partners:
    """Two models' layers whose outputs were paired."""

    layer: str
    other: str
    how: str
    source: str | None = None  # "file.py:12: code"
    other_source: str | None = None


@dataclass(frozen=True)
class Ranked:
    """A layer in which two models differ: its own error, and that of the outputs if nothing else differed."""

    layer: str
    own: float
    effect: float | None = None


def costliest(ranking: list[Ranked], among: Collection[str], most: int = 8) -> dict[str, float]:
    """The fewest layers that make half of the squared error, each with its share of that."""
    squares = {each.layer: each.effect**2 for each in ranking if each.layer in among and each.effect}
    total, shares = sum(squares.values()), dict[str, float]()
    for layer in list(squares)[:most] if 0 < total < math.inf else ():
        if sum(shares.values()) < 0.5:
            shares[layer] = squares[layer] / total
    return shares


@dataclass(frozen=True)
class ChangedSetting:
    holder: str  # as in `SideInfo.configuration`
    key: str
    values: tuple[str, str]
    rates: tuple[int, int] | None = (
        None  # for a sound's length: it fits one at the first rate, read at the second
    )


@dataclass(frozen=True)
class Place:
    step: int
    phase: Phase
    layer: str


@dataclass(frozen=True)
class Repeats:
    runs: int
    fresh: int  # how many of them had a process of their own
    outcomes: int
    spread: Difference | None = None  # the widest, over outputs and parameter gradients
    remedy: tuple[str, ...] | None = None  # the smallest set of settings that made the runs identical
    slowdown: float | None = None
    tried: tuple[Experiment, ...] = ()
    no_deterministic_version: tuple[str, ...] = ()


@dataclass(frozen=True)
class Followed:
    """How far two scripts were compared."""

    steps: int
    by_layer: int  # how many of those were recorded layer by layer
    # Each kind of result that rounding took too far apart to judge, with the last step that was judged.
    held_until: dict[str, int] = field(default_factory=dict)


CheckStatus = Literal["right", "tf32", "inexact", "wrong", "lacking", "unclear"]


@dataclass
class Checked:
    """One entry of the catalogue of `check`, in one dtype."""

    name: str
    dtype: str
    status: CheckStatus
    share: float | None = None  # of its limit, that its largest error takes up. None if nothing of it ran
    varies: bool = False  # from run to run
    cure: str | None = None  # the settings with which it repeats
    lacking: list[str] = field(default_factory=list)  # the cases that do not run on the device


@dataclass
class Result:
    header: Header
    verdict: Verdict = "inconclusive"  # "recorded" is for one side
    findings: list[Finding] = field(default_factory=list)
    coverage: float = 0.0
    calls: int = 0  # the selected layer calls
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    outputs: list[Effect] = field(default_factory=list)
    shown_step: int = 0  # that of `rows` and `outputs`
    followed: Followed | None = None
    first_bits: Place | None = None  # where the sides first differ at all
    curves: Curves | None = None
    repeats: Repeats | None = None
    generation: list[Parting] = field(default_factory=list)
    pairing: list[Partners] = field(default_factory=list)
    ranking: list[Ranked] = field(default_factory=list)  # the costliest first
    checked: list[Checked] = field(default_factory=list)
    changed_settings: list[ChangedSetting] = field(default_factory=list)  # unless the sides agree
    estimated: bool = False  # some figures come from sketches
    tolerance: str | None = None
    next_command: str | None = None  # a command that would settle what is still open
    path: str | None = None  # the file that holds this result

    @property
    def exit_status(self) -> int:
        """0 when the sides agree, 1 when they diverge, 2 when they could not be compared."""
        if any(not finding.allowed for finding in self.findings):
            return 1
        return 2 if any(item.essential for item in self.unchecked) else 0
