"""Pairs the tensors of a dump with a model's. The dump has no order and cannot run, so the model is guided.

Each dumped tensor belongs to the model's tensor that is nearest to it. One that is beyond rounding is a fault
only if, given it, the model stays at least as near to the rest of the dump. Otherwise it is some inner value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from divergence.diagnosis.align.by_value import ALIKE, Match, first_holder, rounding_reach, run_with
from divergence.diagnosis.align.steps import grouped
from divergence.diagnosis.align.stretches import stretches
from divergence.diagnosis.index import Index
from divergence.errors import DivergenceError
from divergence.numerics import layouts, sketch, thresholds
from divergence.numerics.formats import Array, coarsest, format_of
from divergence.numerics.layouts import Layout
from divergence.numerics.measure import has_nan
from divergence.sides.base import Pass
from divergence.sides.matching import can_be_told_by_values, is_boundary
from divergence.trace.schema import Call, Entry, Recording, Store, Stored

# Each trial is a pass: of a tensor that is like one of the model's, and of one that only has its size.
MOST_TRIALS, _MOST_BLIND_TRIALS, _BLIND_AT_A_TIME = 256, 128, 32
_MOST_PLACES = 16  # at which the likeliest tensor is tried first
_NO_FURTHER = 1.05  # a sketch's estimate may grow by this factor as an independent error is taken out


class _Nearest(NamedTuple):
    gap: float
    place: int  # in the model's entries
    layout: Layout | None  # from the dumped tensor to that one


@dataclass(frozen=True)
class _Guided:
    pairs: Mapping[str, _Nearest]  # by the dumped tensor's name
    recording: Recording  # the model's pass, on their values
    nearest: Mapping[str, _Nearest]  # for the other dumped tensors


def own_dtype(array: Array) -> str | None:
    """The arithmetic that a tensor shows. NumPy has no bfloat16, so that is often saved in a wider dtype."""
    if not format_of(array.dtype) or len(np.unique(array.flat()[: 1 << 16])) < thresholds.FEW_ELEMENTS:
        return array.dtype if format_of(array.dtype) else None
    return sketch.narrowest(array) or array.dtype


def dtypes_of(dump: Mapping[str, Stored], model: Recording, store: Store) -> dict[str, str | None]:
    """A tensor that the model has exactly, such as a row of a table, says nothing of the arithmetic."""
    made = [entry.tensor for entry in model.entries if is_boundary(entry) and entry.alias_of is None]
    by_size, found = grouped(made, lambda tensor: tensor.size), dict[str, str | None]()
    for name, tensor in dump.items():
        values = store.get(tensor)
        dtype = own_dtype(values) if tensor.size in by_size else None
        others = (store.get(other) for other in by_size.get(tensor.size, []))
        exact = (other for other in others if dtype != "float32" and own_dtype(other) == dtype != other.dtype)
        is_copy = dtype and any(
            np.allclose(layouts.moments(each), layouts.moments(values), 1e-9, 0) for each in exact
        )
        found[name] = None if is_copy else dtype
    return found


class DumpLineUp:
    """The model's pass must carry a rounding control in `dtype`."""

    def __init__(
        self,
        model: Pass,
        dump: Mapping[str, Stored],
        dtype: str,
        store: Store,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._dump, self._dtype, self._store, self._progress = (
            model,
            dump,
            dtype,
            store,
            progress,
        )
        self._entries, self._index = model.recording.entries, Index(model.recording)
        outputs = (entry for entry in model.recording.outputs() if not entry.slot.is_carried)
        self._ends = {first_holder(model.recording, self._index.places[entry.slot]) for entry in outputs}
        self._places = [
            place
            for place, entry in enumerate(self._entries)
            if is_boundary(entry)
            and entry.alias_of is None
            and (can_be_told_by_values(entry.tensor) or place in self._ends)
        ]
        self._sketches: dict[tuple[str, tuple[int, ...]], dict[Layout | None, sketch.Sketch]] = {}
        self._tried: set[tuple[str, int]] = set()
        self._blind_trials = 0

    def run(self, asked: Mapping[str, int], dtypes: Mapping[str, str | None]) -> Match:
        guided = self._settled({name: self._as_placed(name, place) for name, place in asked.items()})
        while self._open_ends(guided) and len(self._tried) < MOST_TRIALS + self._blind_trials:
            self._progress("Looking for where the dump parts from the model")
            tried = len(self._tried)
            if (better := self._next_fault(guided)) is not None:
                guided = better
            elif len(self._tried) == tried:
                break
        return self._as_match(self._with_the_outputs(self._with_an_output_of_nan(guided)), dtypes)

    # Passes

    def _arranged(self, name: str, place: int, layout: Layout | None) -> Array:
        tensor = self._entries[place].tensor
        values = layouts.arranged(self._store.get(self._dump[name]), tensor.shape, layout)
        return values if format_of(tensor.dtype) and format_of(values.dtype) else values.cast(tensor.dtype)

    def _guided_by(self, pairs: Mapping[str, _Nearest], keeps: bool = False) -> _Guided:
        given = {
            self._entries[place].slot: self._store.put(self._arranged(name, place, layout), "output")
            for name, (_, place, layout) in pairs.items()
        }
        recording = run_with(self._model, given, self._model.recording.padding, keeps)
        made, by_shape = recording.slots(), dict[tuple[int, ...], dict[int, sketch.Sketch]]()
        for place in self._places:
            entry = made.get(self._entries[place].slot)
            if entry and entry.tensor.sketch and entry.tensor.shape == self._entries[place].tensor.shape:
                by_shape.setdefault(entry.tensor.shape, {})[place] = sketch.unpack(
                    entry.tensor.dtype, entry.tensor.sketch
                )
        nearest = {name: self._nearest(name, by_shape) for name in self._dump if name not in pairs}
        return _Guided(pairs, recording, {name: each for name, each in nearest.items() if each})

    def _sketches_of(self, name: str, shape: tuple[int, ...]) -> dict[Layout | None, sketch.Sketch]:
        """In each layout that fits this shape."""
        if (name, shape) not in self._sketches:
            padding, found = self._model.recording.padding, {}
            for layout in layouts.between(self._dump[name].shape, shape):
                values = layouts.arranged(self._store.get(self._dump[name]), shape, layout)
                found[layout] = sketch.unpack(
                    values.dtype, sketch.sketch(padding.filled(values) if padding else values)
                )
            self._sketches[name, shape] = found
        return self._sketches[name, shape]

    def _nearest(
        self, name: str, made: Mapping[tuple[int, ...], Mapping[int, sketch.Sketch]]
    ) -> _Nearest | None:
        found = []
        for shape, sketches in made.items():
            for layout, own in self._sketches_of(name, shape).items():
                alike = [
                    place for place, each in sketches.items() if len(each.projections) == len(own.projections)
                ]
                if alike and own.norm:
                    distances = np.linalg.norm(
                        [sketches[p].projections - own.projections for p in alike], axis=1
                    )
                    place = alike[int(np.nan_to_num(distances, nan=math.inf).argmin())]
                    found.append(_Nearest(sketch.estimate(sketches[place], own).gap, place, layout))
        return min(found, key=lambda each: each.gap, default=None)

    def _is_rounding(self, nearest: _Nearest) -> bool:
        entry = self._entries[nearest.place]
        if not format_of(entry.tensor.dtype):
            return nearest.gap <= sketch.resolution("float32")
        return nearest.gap <= min(rounding_reach(entry, self._dtype), thresholds.GROSS)

    def _free(self, guided: _Guided) -> dict[str, _Nearest]:
        """The dumped tensors that are nearest to a tensor of the model, if that has no partner yet."""
        taken = {self._entries[each.place].tensor.checksum for each in guided.pairs.values()}
        best: dict[int, str] = {}
        for name, nearest in sorted(guided.nearest.items(), key=lambda item: item[1].gap):
            if (checksum := self._entries[nearest.place].tensor.checksum) not in taken:
                best[nearest.place] = name
                taken.add(checksum)
        return {best[place]: guided.nearest[best[place]] for place in sorted(best)}

    def _settled(self, pairs: Mapping[str, _Nearest]) -> _Guided:
        """With these pairs, and all that then come within rounding."""
        guided = self._guided_by(pairs)
        while more := {name: each for name, each in self._free(guided).items() if self._is_rounding(each)}:
            guided = self._guided_by({**guided.pairs, **more})
        return guided

    # Faults

    def _open_ends(self, guided: _Guided) -> set[int]:
        """A tensor and its reshaped copy are one."""
        reached = {self._entries[each.place].tensor.checksum for each in guided.pairs.values()}
        return {place for place in self._ends if self._entries[place].tensor.checksum not in reached}

    def _alike(self, guided: _Guided) -> dict[str, _Nearest]:
        def tells(place: int) -> bool:
            entry = self._entries[place]
            return entry.owner >= 0 and (entry.tensor.size >= thresholds.FEW_ELEMENTS or place in self._ends)

        return {
            name: each for name, each in self._free(guided).items() if each.gap < ALIKE and tells(each.place)
        }

    def _next_fault(self, guided: _Guided) -> _Guided | None:
        """The first in the model's order. A gross one before it would be taken for that one's."""
        alike = [item for item in self._alike(guided).items() if (item[0], item[1].place) not in self._tried]
        if blind := self._blind_trial(guided, alike[0][1].place if alike else None):
            return blind
        if not alike:
            return None
        name, nearest = alike[0]
        trial = self._trial(guided, name, nearest)
        if trial and self._new_pairs(guided, trial, name):
            return trial
        if nearest.gap > thresholds.GROSS and (blind := self._blind_trial(guided, None)):
            return blind  # so far off, it may be like that tensor by chance
        return trial if trial and self._is_no_further(guided, trial, name) else None

    def _blind_trial(self, guided: _Guided, end: int | None) -> _Guided | None:
        """With the first pair by size alone that brings another tensor into line."""
        untried = (pair for pair in self._by_size_alone(guided, end) if pair not in self._tried)
        for name, place in islice(untried, min(_BLIND_AT_A_TIME, _MOST_BLIND_TRIALS - self._blind_trials)):
            self._blind_trials += 1
            trial = self._trial(guided, name, self._as_placed(name, place))
            if trial and self._new_pairs(guided, trial, name):
                return trial
        return None

    def _by_size_alone(self, guided: _Guided, end: int | None) -> list[tuple[str, int]]:
        """Dumped tensors that are near to nothing, at the model's unpaired tensors on the way to `end`."""
        taken = {each.place for each in guided.pairs.values()}
        ends = self._open_ends(guided) if end is None else {end}
        sources = stretches(self._index, taken | ends)
        places = sorted({source for place in ends for source in sources[place]}.intersection(self._places))
        least = thresholds.GROSS if end is None else ALIKE
        strangers = [name for name, each in guided.nearest.items() if each.gap >= least]
        pairs = [
            (name, place)
            for place in places
            for name in strangers
            if thresholds.FEW_ELEMENTS <= self._dump[name].size == self._entries[place].tensor.size
        ]
        # If the names go in the model's order, the next of them is the likeliest.
        names = list(self._dump)
        known = [names.index(name) for name in sorted(guided.pairs, key=lambda n: guided.pairs[n].place)]
        following = [name for name in strangers if known and names.index(name) > known[-1]][:1]
        if known != sorted(known):
            return pairs
        return [pair for pair in pairs if pair[0] in following][:_MOST_PLACES] + pairs

    def _as_placed(self, name: str, place: int) -> _Nearest:
        mine, theirs = self._store.get(self._entries[place].tensor), self._store.get(self._dump[name])
        return _Nearest(
            math.inf, place, layouts.closest(theirs, mine, layouts.between(theirs.shape, mine.shape))
        )

    def _trial(self, guided: _Guided, name: str, nearest: _Nearest) -> _Guided | None:
        """None if the model cannot take those values, or leaves a later pair by them."""
        self._tried.add((name, nearest.place))
        try:
            trial = self._settled({**guided.pairs, name: nearest})
        except DivergenceError:
            return None
        before, after = self._errors(guided), self._errors(trial)
        is_lost = (
            not self._is_rounding(each._replace(gap=after[other])) and after[other] > 2 * before[other]
            for other, each in guided.pairs.items()
        )
        return None if any(is_lost) else trial

    def _errors(self, guided: _Guided) -> dict[str, float]:
        made = guided.recording.slots()
        found = {name: made.get(self._entries[each.place].slot) for name, each in guided.pairs.items()}
        return {
            name: entry.own_error.gap if entry and entry.own_error else math.inf
            for name, entry in found.items()
        }

    @staticmethod
    def _new_pairs(guided: _Guided, trial: _Guided, name: str) -> set[str]:
        return trial.pairs.keys() - guided.pairs.keys() - {name}

    def _is_no_further(self, guided: _Guided, trial: _Guided, name: str) -> bool:
        place = trial.pairs[name].place
        later = [(other, each) for other, each in self._alike(guided).items() if each.place > place]
        return all(
            trial.nearest[other].gap <= _NO_FURTHER * each.gap
            for other, each in later[:2]
            if other in trial.nearest
        )

    def _with_an_output_of_nan(self, guided: _Guided) -> _Guided:
        """Its values tell nothing, so it can only be taken for an output of its size."""
        taken, ends = {each.place for each in guided.pairs.values()}, self._open_ends(guided)
        spoiled = [n for n in self._dump if n not in guided.pairs and has_nan(self._store.get(self._dump[n]))]
        sizes = {self._dump[name].size: name for name in reversed(spoiled)}
        for place in (place for place in sorted(ends) if self._entries[place].tensor.size in sizes):
            if taken and not has_nan(self._store.get(self._entries[place].tensor)):
                name = sizes[self._entries[place].tensor.size]
                return replace(guided, pairs={**guided.pairs, name: _Nearest(math.inf, place, None)})
        return guided

    def _with_the_outputs(self, guided: _Guided) -> _Guided:
        """Where the dump is the model's up to some layer, one stranger of an output's size is that output."""
        pairs, taken = dict(guided.pairs), {each.place for each in guided.pairs.values()}
        for place in self._open_ends(guided) if any(self._entries[p].owner >= 0 for p in taken) else ():
            size = self._entries[place].tensor.size
            fitting = [
                n for n, each in guided.nearest.items() if each.gap >= ALIKE and self._dump[n].size == size
            ]
            if len(fitting) == 1 and fitting[0] not in pairs:
                pairs[fitting[0]] = self._as_placed(fitting[0], place)
        return self._guided_by(pairs, keeps=True)

    def _as_match(self, guided: _Guided, dtypes: Mapping[str, str | None]) -> Match:
        """The paired tensors as a pass with a call for each, in the model's order and layouts."""
        made, recording = guided.recording.slots(), Recording(calls=[Call("", 0, "dump")], holds_state=True)
        dtype, own, holders = None, {}, {}
        for name, (_, place, layout) in sorted(guided.pairs.items(), key=lambda item: item[1].place):
            mine = made.get(self._entries[place].slot)
            if mine is None or mine.own_error is None or mine.owner < 0:
                continue
            dtype = coarsest([dtype, dtypes[name]])  # what follows a narrow tensor inherits its rounding
            tensor, position = (
                self._store.put(self._arranged(name, place, layout), "output"),
                len(recording.entries),
            )
            recording.calls.append(
                Call(name, 0, "tensor", 0, position, position + 1, dtype=dtype, inner=dtype)
            )
            entry = Entry(name, 0, "output", "", tensor, len(recording.calls) - 1, partner=place)
            recording.entries.append(replace(entry, own_error=mine.own_error.reversed()))
            own[place], holders[self._entries[place].tensor.checksum] = mine.tensor, position
        for output in self._model.recording.outputs():
            if output.tensor.checksum in holders:
                holder = holders[output.tensor.checksum]
                recording.entries.append(Entry(*output.slot, recording.entries[holder].tensor, 0, holder))
        recording.calls[0].stop, recording.calls[0].dtype = len(recording.entries), dtype
        return Match(recording, {}, own)
