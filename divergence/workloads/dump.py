"""`compare --against DUMP`: the model is side 0, and the tensors that another runtime saved are side 1."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from divergence.diagnosis.align.by_value import Match, first_holder
from divergence.diagnosis.align.dump import DumpLineUp, dtypes_of
from divergence.diagnosis.checks.two_models.check import TwoModels
from divergence.diagnosis.gaps import Gap
from divergence.diagnosis.index import listed
from divergence.diagnosis.verdict import Summary
from divergence.errors import DivergenceError
from divergence.numerics import layouts, thresholds
from divergence.numerics.formats import coarsest, format_of
from divergence.sides import dumps
from divergence.sides.base import Pass
from divergence.sides.live import LiveSide
from divergence.sides.matching import Pairing, candidates, is_boundary
from divergence.sides.opening import Runners
from divergence.spec import SideSpec
from divergence.trace.result import Result
from divergence.trace.schema import DUMP, Entry, Key, Recording, SideInfo, Store, Stored, flat_structure
from divergence.workloads import batch_layouts
from divergence.workloads.context import Context

_ARGUMENTS = (
    "input_ids", "pixel_values", "input_features", "input_values", "inputs_embeds",
    "attention_mask", "token_type_ids", "position_ids", "decoder_input_ids", "decoder_attention_mask",
)  # fmt: skip
_LIKE_AN_INPUT = re.compile(r"(?i)inp|batch|token|ids|image|pixel|\bx\b|\bin\b")
_LIKE_AN_OUTPUT = ("output", "outputs", "out", "logits", "result", "final", "y")
_MOST_INPUTS = 24  # of the dump's tensors that are tried as the batch


def compare(context: Context, runners: Runners, spec: SideSpec, path: Path, is_given_a_batch: bool) -> Result:
    writer, job = context.writer, runners.job
    if job.training or job.generate or job.layers or spec.get("batch"):
        raise DivergenceError(
            "A dump is compared whole, in one forward pass. Drop --steps, --generate, --layers and batch=."
        )
    context.progress("Reading the dump")
    with writer.keeping(None):
        dump = dumps.read(path, writer)
    context.progress("Loading the model")
    side = LiveSide(runners.open(spec), job, writer, stores_weight_hashes=True)
    with writer.keeping(None):
        batch = side.batch(0) if is_given_a_batch else _find_batch(side, dump, path, writer)
    context.require_space(side.runner, batch, 1)
    with writer.keeping(Key()):
        model = side.run(0, batch)
    dtypes = dtypes_of(dump, model.recording, writer)
    dtype = coarsest([model.noise_dtype, *dtypes.values()]) or "float32"
    context.progress("Running the rounding control")
    side.add_control(0, model.as_noisy_as(dtype), everywhere=True)
    with writer.keeping(Key()):
        side.add_real_results(model, "side 0")
    context.progress("Lining the dump up")
    asked = _asked_for(context.pairs, model.recording, dump)
    match = DumpLineUp(model, dump, dtype, writer, context.progress).run(asked, dtypes)
    info = SideInfo(DUMP, dtype=match.recording.calls[0].dtype, forward_only="a dump")
    header = context.header("compare", runners, side.runner, [side.info, info])
    header.batch = batch.notes[0] if batch.notes else header.batch
    summary = Summary(header, context.allow, context.tolerance)
    passes = [model, Pass(match.recording, info)]
    context.keep_evidence(
        TwoModels(summary, passes, writer, context.progress).judge_pairs(match, (), {}), Key()
    )
    _list_what_is_unpaired(summary, model.recording, match, dump, writer)
    for number, done in enumerate(passes):
        writer.add(Key(number), done.recording)
    return context.publish(summary.finish())


def _find_batch(side: LiveSide, dump: Mapping[str, Stored], path: Path, store: Store) -> Recording:
    """The dump's tensors that are named as arguments, else the model's own batch, else any of the dump's."""
    entries = [Entry(name, 0, "output", "", tensor) for name, tensor in dump.items()]
    known, own = candidates(entries, store), side.batch(0)
    pairing = Pairing(entries, known, dict.fromkeys(known, thresholds.GROSS / 2))
    first = None
    for batches in _possible_batches(dump, own, side.info.dtype, store):
        found = batch_layouts.best(side.runner, batches, pairing)
        if found and found[1]:
            return found[0]
        first = first or found
    if first is None and not own.entries:
        raise DivergenceError(
            f"The model has no batch, and it runs on none of the tensors in {path}. "
            "Pass the batch that the dump was made from with --input."
        )
    return first[0] if first else own


def _possible_batches(
    dump: Mapping[str, Stored], own: Recording, dtype: str | None, store: Store
) -> Iterator[list[Recording]]:
    def batch_of(names: list[str], by_name: bool) -> list[Recording]:
        entries = [
            Entry("", 0, "batch", name if by_name else "0", _as_an_input(dump[name], dtype, store))
            for name in names
        ]
        structure = flat_structure(0, names) if by_name else flat_structure(1)
        batch = Recording(entries=entries, structure=structure, notes=[f"the dump's {listed(names, 4)}"])
        others = batch_layouts.in_other_layouts(batch, own, store)
        return [batch, *(replace(other, notes=[f"{batch.notes[0]}, {how}"]) for other, how in others)]

    arguments = dict.fromkeys(
        [*(entry.path for entry in own.role("batch") if entry.path.isidentifier()), *_ARGUMENTS]
    )
    if named := [name for name in arguments if name in dump]:
        yield batch_of(named, by_name=True)
    if own.entries:
        yield [own]
    likely = sorted(
        dump, key=lambda name: (not _LIKE_AN_INPUT.search(name), bool(format_of(dump[name].dtype)))
    )
    if len(own.role("batch")) < 2:
        yield [batch for name in islice(likely, _MOST_INPUTS) for batch in batch_of([name], by_name=False)]


def _as_an_input(tensor: Stored, dtype: str | None, store: Store) -> Stored:
    wanted = "int64" if "int" in tensor.dtype else dtype if "float" in tensor.dtype else None
    return store.put(store.get(tensor).cast(wanted), "batch") if wanted else tensor


def _asked_for(words: tuple[str, ...], model: Recording, dump: Mapping[str, Stored]) -> dict[str, int]:
    """`--pair LAYER=TENSOR`."""
    found = {}
    for word in words:
        layer, _, name = word.partition("=")
        if name not in dump:
            raise DivergenceError(
                f"--pair {word}: the dump has no tensor {name!r}. It has: {listed(list(dump), 8)}."
            )
        outputs = (
            n
            for n, e in enumerate(model.entries)
            if (e.layer, e.role) == (layer, "output") and is_boundary(e)
        )
        if (
            place := next((n for n in outputs if model.entries[n].tensor.size == dump[name].size), None)
        ) is None:
            raise DivergenceError(
                f"--pair {word}: no layer {layer!r} gave an output of that size. Name another."
            )
        found[name] = first_holder(model, place)
    return found


def _list_what_is_unpaired(
    summary: Summary, model: Recording, match: Match, dump: Mapping[str, Stored], store: Store
) -> None:
    paired = {entry.layer for _, entry in match.pairs()}
    given = {layouts.moments(store.get(e.tensor))[0] for e in model.role("batch") if e.tensor.size}
    last = max((place for place, _ in match.pairs()), default=-1)
    later = [
        e.layer for e in model.entries[last + 1 :] if e.role == "output" and e.is_own_work and is_boundary(e)
    ]
    if not paired:
        summary.skip("the dumped tensors", Gap.NOTHING_MATCHES, first=listed(later[:1]))
        return
    if later and not match.recording.outputs():
        summary.skip(f"the layers after {model.entries[last].layer}", Gap.DUMP_ENDS, next=listed(later, 4))
    known = {dump[name].checksum for name in paired if name in dump}  # a block's output is its last layer's
    others = {name: store.get(t) for name, t in dump.items() if t.checksum not in known and t.size}
    lone = [name for name, values in others.items() if layouts.moments(values)[0] not in given]
    for output in match.recording.outputs():
        names = (output.path.lower(), *_LIKE_AN_OUTPUT)
        named = [name for name in dump if name.lower() in names and dump[name].size == output.tensor.size]
        if named and set(named) <= set(lone):
            summary.skip(
                f"the dump's {named[0]}", Gap.DUMP_GOES_ON, partner=match.recording.first_of(output).layer
            )
    if lone:
        summary.skip(f"the dump's {listed(lone)}", Gap.UNPAIRED_DUMP)
