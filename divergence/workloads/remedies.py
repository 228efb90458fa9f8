"""Finds the fewest settings that make a side repeat exactly, and what they cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from statistics import median

from divergence.errors import DivergenceError
from divergence.sides.base import Runner
from divergence.sides.opening import Runners
from divergence.spec import SideSpec
from divergence.trace.result import Repeats
from divergence.trace.schema import Experiment
from divergence.workloads.context import Context

_TIMINGS = 7


def _candidates(runners: Runners, main: Runner, side: SideSpec, varies_here: bool) -> list[str]:
    """The mildest first."""
    now = main.info().settings
    kernels = ["=".join(switch) for switch in main.steadying_switches()]
    hashing = ["hashseed=0"] if runners.can_start_processes and not side.get("hashseed") else []
    ordered = kernels + hashing if varies_here else hashing + kernels
    return [word for word in ordered if now.get(word.split("=")[0]) != word.split("=")[1]]


def _with(side: SideSpec, words: list[str]) -> SideSpec:
    return reduce(lambda changed, word: changed.changed(*word.split("=")), words, side)


def find(
    context: Context,
    runners: Runners,
    main: Runner,
    side: SideSpec,
    repeats: Repeats,
    identical: Callable[[SideSpec, bool], bool],
    varies_here: bool,
) -> Repeats:
    """`identical(side, thorough)` repeats a side; only a thorough test is sure to use fresh processes."""
    tried: dict[str, Experiment] = {}

    def works(words: list[str]) -> bool:
        name = "+".join(words)
        if name not in tried:
            context.progress(f"Trying {name}")
            try:
                changed = _with(side, words)
                quick_first = varies_here and repeats.fresh > 0
                tried[name] = Experiment(
                    name, fixed=(not quick_first or identical(changed, False)) and identical(changed, True)
                )
            except DivergenceError as error:
                tried[name] = Experiment(name, note=str(error).splitlines()[0][:200])
        return tried[name].fixed

    candidates = _candidates(runners, main, side, varies_here)
    remedy = next(([word] for word in candidates if works([word])), None)
    together = [word for word in candidates if remedy is None and not tried[word].note]
    if len(together) > 1 and works(together):
        remedy = together
        for word in reversed(together):
            rest = [other for other in remedy if other != word]
            remedy = rest if rest and works(rest) else remedy
    is_pass = not runners.job.generate  # a prompt alone may be no batch that the model runs on
    lacking = tuple(main.lacking_determinism(main.batch(0))) if is_pass else ()
    slowdown = _slowdown(runners, main, _with(side, remedy)) if remedy and is_pass else None
    return replace(
        repeats,
        remedy=tuple(remedy) if remedy else None,
        slowdown=slowdown,
        tried=tuple(tried.values()),
        no_deterministic_version=lacking,
    )


def _slowdown(runners: Runners, main: Runner, side: SideSpec) -> float:
    both, batch = (main, runners.open(side, like=main)), main.batch(0)
    rounds = [[runner.seconds(batch) for runner in both] for _ in range(_TIMINGS + 1)]
    return median(after / before for before, after in rounds[1:])  # the first round warms up
