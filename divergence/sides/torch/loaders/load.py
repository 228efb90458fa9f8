"""Puts a model and its batch together."""

from __future__ import annotations

import copy
import io
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.loading import code
from divergence.sides.loading.code import CodeReference
from divergence.sides.loading.formats import FileFormat, identify
from divergence.sides.torch import settings, trees
from divergence.sides.torch.loaders import exported, inference, media, models, torchscript
from divergence.sides.torch.loaders.fitting import BatchFitter, as_targets, describe, with_tensors
from divergence.sides.torch.loaders.methods import entered_by, require_forward
from divergence.sides.torch.loaders.models import Loaded
from divergence.sides.torch.loaders.probe import CPU, is_lazy
from divergence.sides.torch.loaders.wrappers import UnwrappedAnatomy, unwrapped
from divergence.sides.torch.subject import Subject, convert, install
from divergence.sides.torch.trees import Batch
from divergence.spec import Source

_DATA = (
    FileFormat.TORCH,
    FileFormat.LEGACY,
    FileFormat.PICKLE,
    FileFormat.SAFETENSORS,
    FileFormat.NPY,
    FileFormat.NPZ,
)
_MOST_BATCHES = 1000


def load(source: Source, need_batch: bool = True, built: code.Built | None = None) -> Subject:
    """Without `need_batch`, a trace supplies the batch. `built` is what its code gave, if that has run."""
    with settings.seeded(CPU, 0):
        loaded = models.read(source, built)
        subject = _subject(loaded, owned=True, method=source.method)
        if source.input:
            value, name, saved = read_value(source.input, source.trust)
            _take(subject, value, f"from {name}", saved, name)
        elif source.text or source.image or source.audio:
            _set(subject, *media.batch_of(subject.model, source, subject.notes))
        elif source.shape:
            _set(subject, inference.of_shape(subject, source.shape), "seeded from --shape")
        else:
            _default_batch(subject, loaded, need_batch, "from the model's code")
        return _initialised(subject)


def from_objects(
    model: nn.Module, batch: Any = None, need_batch: bool = True, method: str | None = None
) -> Subject:
    """A caller's live model, which must be left as it is."""
    anatomy = None
    if isinstance(model, torch.export.ExportedProgram):
        model, anatomy, _ = exported.rebuilt(model)
    if not isinstance(model, nn.Module):
        raise DivergenceError(
            f"The model is a {type(model).__name__}. "
            "Pass an nn.Module, a Keras model, a file or 'file.py:name'."
        )
    with settings.seeded(CPU, 0):
        name = type(unwrapped(model)).__name__
        loaded = Loaded(model, name, batch=batch, anatomy=anatomy)
        subject = _subject(loaded, owned=False, method=method)
        _default_batch(subject, loaded, need_batch, "passed by the caller")
        return _initialised(subject)


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy`, which on its own fails on a lazy layer's buffers."""
    unsized: list[Any] = [buffer for buffer in model.buffers() if nn.parameter.is_lazy(buffer)]
    return copy.deepcopy(model, {id(buffer): type(buffer)(dtype=buffer.dtype) for buffer in unsized})


def _subject(loaded: Loaded, owned: bool, method: str | None) -> Subject:
    """`owned` says that the model is ours to change."""
    model, name, notes = loaded.model, loaded.description, loaded.notes
    if method and (loaded.anatomy or isinstance(model, torch.jit.ScriptModule)):
        raise DivergenceError(f"{name} is a saved graph, so --method cannot reach into it. Drop that.")
    if isinstance(model, torch.fx.GraphModule) and "train" in vars(model):
        raise DivergenceError(
            "The model came from ExportedProgram.module(), which has lost its layers. "
            "Pass the program itself, or its .pt2 file."
        )
    model, anatomy = unwrapped(model), loaded.anatomy or UnwrappedAnatomy(model)
    notes += anatomy.notes()
    if isinstance(model, torch.jit.ScriptModule):  # which code made or loaded
        torch.jit.save(model, archive := io.BytesIO())
        model, anatomy = torchscript.read(Path(name), archive.getvalue())
        notes += anatomy.notes()
    elif not owned and is_lazy(model):
        with anatomy.scope(CPU):
            model, owned = _copy(model), True
        anatomy = UnwrappedAnatomy(model)
    if method:
        model, name = entered_by(model, method), f"{name}.{method}"
        anatomy = UnwrappedAnatomy(model)
    require_forward(model, name)
    if any(t.is_meta for t in model.parameters()):
        raise DivergenceError(f"{name} has weights on the meta device. Build it on the CPU.")
    return _on_cpu(Subject(model, None, name, notes=notes, anatomy=anatomy, missing=loaded.missing), owned)


def _on_cpu(subject: Subject, owned: bool) -> Subject:
    if owned and (elsewhere := {cell: t for cell, t in subject.state().items() if t.device != CPU}):
        install(convert(elsewhere, lambda tensor: tensor.to(CPU)), subject.layers.values())
    return subject


def _detached(batch: Batch) -> Batch:
    """On the CPU and in no graph. A tensor that asked for a gradient still does."""
    return trees.map_batch(batch, lambda _, t: t.detach().cpu().requires_grad_(t.requires_grad))


def _set(subject: Subject, batch: Batch, origin: str) -> None:
    subject.batch, subject.batch_description = _detached(batch), describe(batch, origin)


def _take(subject: Subject, value: Any, origin: str, saved: bool = False, name: str = "The batch") -> None:
    reading = BatchFitter(subject, saved, name).fit(value)
    _set(subject, reading.batch, origin)
    subject.targets = reading.targets
    subject.notes += reading.notes


def _default_batch(subject: Subject, loaded: Loaded, need_batch: bool, origin: str) -> None:
    if loaded.batch is not None:
        _take(subject, loaded.batch, origin)
    elif loaded.example is not None:
        _set(subject, loaded.example, "saved with the model")
    elif (example := getattr(subject.model, "example_input_array", None)) is not None:  # Lightning's
        _take(subject, example, "from example_input_array")
    elif need_batch and not is_lazy(subject.model):
        _set(subject, inference.infer(subject), "inferred and seeded")
        subject.batch_is_a_guess = True


def _initialised(subject: Subject) -> Subject:
    """Lazy layers make their weights on their first call, which must come before any side copies them."""
    if not is_lazy(subject.model):
        return subject
    if subject.batch is None:
        raise DivergenceError(
            f"{subject.description} has lazy layers, which a batch must size. Add --shape or --input."
        )
    modes = {layer: layer.training for layer in subject.layers.values()}
    args, kwargs = trees.map_batch(subject.batch, lambda _, tensor: tensor.clone())
    with code.running("Initialising the lazy layers"), subject.anatomy.scope(CPU), torch.no_grad():
        subject.model.eval()(*args, **kwargs)
    for layer, mode in modes.items():
        vars(layer)["training"] = mode
    if is_lazy(subject.model):
        raise DivergenceError(
            f"{subject.description} has a lazy layer that is never called. Give it its sizes."
        )
    return replace(subject, notes=[*subject.notes, "The lazy layers were initialised from this batch."])


def read_value(text: str, trust: bool) -> tuple[Any, str, bool]:
    """What a file or code reference gives, its name without folders, and whether it is a file."""
    if reference := CodeReference.parse(text):
        return code.evaluate(reference), reference.short, False
    path = Path(text).expanduser()
    kind = identify(path)
    value = models.read_data(path, kind, trust) if kind in _DATA else nn.Module()
    if isinstance(value, nn.Module):
        what = "" if kind in _DATA else f": {kind.value}"
        raise DivergenceError(
            f"{path} is a model, not data{what}. Name a .pt, .npy, .npz or safetensors file of tensors."
        )
    return value, path.name, True


def _training_value(text: str) -> tuple[Any, str, bool]:
    try:
        return read_value(text, False)
    except DivergenceError as error:
        if "--trust" not in str(error):
            raise
        raise DivergenceError(
            f"{str(error).splitlines()[0]}\n"
            "Save plain tensors, or load the file in a function and name that: file.py:name."
        ) from None


def load_batches(reference: str, subject: Subject) -> list[tuple[Batch, torch.Tensor | None]]:
    """`--batches`: a sequence of batches, each with its targets if it has any."""
    value, name, saved = _training_value(reference)
    stacked = list(value.values()) if isinstance(value, Mapping) else value if type(value) is tuple else []
    if stacked and all(isinstance(part, torch.Tensor | np.ndarray) and part.ndim for part in stacked):
        if len({len(part) for part in stacked}) > 1:
            raise DivergenceError(
                f"The arrays in {name} hold different numbers of batches. Save one for each step."
            )
        rows = zip(*stacked)
        value = [dict(zip(value, row)) for row in rows] if isinstance(value, Mapping) else list(rows)
    if not isinstance(value, Iterable) or isinstance(value, Mapping | str) or getattr(value, "ndim", 1) == 0:
        raise DivergenceError(
            f"{name} is not a sequence of batches. Give a list, a DataLoader or stacked arrays."
        )
    with code.running(f"Reading {name}"):
        items = list(itertools.islice(value, _MOST_BATCHES))
    if not items:
        raise DivergenceError(f"{name} holds no batches. Give a list of at least one.")
    fitter = BatchFitter(subject, saved, f"A batch of {name}")
    readings = [fitter.fit(item) for item in items]
    notes = dict.fromkeys(note for reading in readings for note in reading.notes)
    subject.notes += [note for note in notes if note not in subject.notes]
    subject.batch_description = describe(readings[0].batch, f"the first of {len(items)} from {name}")
    return [(_detached(reading.batch), reading.targets) for reading in readings]


def load_targets(reference: str) -> torch.Tensor:
    value, name, _ = _training_value(reference)
    value = with_tensors(value, [])
    if isinstance(value, list) and value and all(isinstance(item, int | float) for item in value):
        value = torch.tensor(value)
    found = [tensor for _, tensor in trees.split(value)[1]]
    if len(found) != 1:
        raise DivergenceError(
            f"{name} holds {len(found)} tensors. Save the targets alone: torch.save(y, 'y.pt')."
        )
    return as_targets(found[0])
