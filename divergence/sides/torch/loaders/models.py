"""From what the user named as MODEL to a module, by way of the right reader."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.loading import code
from divergence.sides.loading.code import CodeReference
from divergence.sides.loading.formats import FileFormat, identify, is_model_id, listed, needs_trust
from divergence.sides.loading.frameworks import framework_of
from divergence.sides.loading.numpy_files import read_numpy
from divergence.sides.private_values import folder_in_words
from divergence.sides.torch.loaders import (
    adapters,
    arrays,
    exported,
    huggingface,
    pickles,
    torchscript,
    weights,
)
from divergence.sides.torch.loaders.fitting import with_tensors
from divergence.sides.torch.loaders.graphs import GraphAnatomy
from divergence.sides.torch.loaders.wrappers import unwrapped
from divergence.sides.torch.trees import Batch
from divergence.spec import Source


@dataclass
class Loaded:
    model: Any
    description: str
    notes: list[str] = field(default_factory=list)
    batch: Any = None  # from the model's code or the caller, in any form
    example: Batch | None = None  # the arguments that a graph was saved with
    anatomy: GraphAnatomy | None = None
    missing: list[str] = field(default_factory=list)  # the weights that its checkpoint lacks


def read(source: Source, built: code.Built | None) -> Loaded:
    if built := built or code.build_named(source):
        return Loaded(built.model, built.name, batch=built.batch)
    arguments, path = code.parse_arguments(source.arguments), Path(source.model).expanduser()
    hub = path.is_dir() or is_model_id(source.model)
    if source.code and hub:
        raise code.brings_its_own_code(source)
    if hub:
        return _from_hugging_face(source, path, arguments)
    return _from_file(path, source, arguments)


def _from_hugging_face(source: Source, path: Path, arguments: dict[str, Any]) -> Loaded:
    place = str(path) if path.is_dir() else source.model
    if adapter := adapters.configuration_file(place):
        model, notes, missing = adapters.read(place, adapter, source.trust, arguments)
    else:
        model, notes, missing = huggingface.whole_model(place, source.trust, arguments)
    state = model.state_dict(keep_vars=True)
    for key in missing:  # so that they are the same on every machine
        state[key].data.zero_()
    if missing:
        notes.append(f"The checkpoint lacks {listed(missing)}, which this run did not read.")
    name = folder_in_words(path.resolve().name) if path.is_dir() else source.model
    return Loaded(model, f"{name} ({type(model).__name__})", notes, missing=missing)


def read_data(path: Path, kind: FileFormat, trust: bool, module: Any = None) -> Any:
    """The content of a file that holds tensors or pickled objects."""
    if kind in (FileFormat.NPY, FileFormat.NPZ):
        return read_numpy(path)
    if kind is FileFormat.SAFETENSORS:
        return arrays.read_safetensors(path)
    return pickles.read(path, kind, trust, module)


def _from_file(path: Path, source: Source, arguments: dict[str, Any]) -> Loaded:
    kind = identify(path)
    if kind in (FileFormat.TORCHSCRIPT, FileFormat.EXPORTED) and not source.trust:
        raise needs_trust(path, f"is {kind.value}, which holds code that torch cannot restrict")
    reference = CodeReference.of(source.code) if source.code else None
    module = reference.module() if reference else None
    if kind is FileFormat.TORCHSCRIPT:
        model, anatomy = torchscript.read(path, path.read_bytes())
        loaded = Loaded(model, f"{path.name} (TorchScript)", anatomy=anatomy)
    elif kind is FileFormat.EXPORTED:
        model, anatomy, example = exported.read(path)
        loaded = Loaded(model, f"{path.name} (torch.export)", example=example, anatomy=anatomy)
    else:
        content = read_data(path, kind, source.trust, module)
        if (whole := _whole_module(content, path)) is None:
            return _from_weights(path, content, reference, arguments)
        loaded = whole
    if arguments:
        raise DivergenceError(f"{path} holds a whole model, so there is no constructor to call. Drop --arg.")
    return loaded


def _whole_module(content: Any, path: Path) -> Loaded | None:
    if isinstance(content, nn.Module):
        return Loaded(content, f"{path.name} ({type(unwrapped(content)).__name__})")
    items = content.items() if isinstance(content, Mapping) else ()
    inside = {k: v for k, v in items if isinstance(v, nn.Module) and next(v.parameters(), None) is not None}
    if not inside:
        return None
    key = "model" if "model" in inside else next(iter(inside))
    loaded = Loaded(inside[key], f"{path.name} ({type(unwrapped(inside[key])).__name__})")
    if others := [str(other) for other in inside if other != key]:
        loaded.notes.append(
            f"The model is the one under {key!r}; those under {listed(others)} were not used."
        )
    # A checkpoint may hold the architecture and, beside it, the weights that count.
    if saved := {k: content[k] for k in ("state_dict", "model_state_dict") if k in content}:
        loaded.notes += weights.load_into(loaded.model, saved, str(path), f"the module under {key!r}")
    return loaded


def _from_weights(
    path: Path, content: Any, reference: CodeReference | None, arguments: dict[str, Any]
) -> Loaded:
    notes: list[str] = []
    if isinstance(content, dict) and not any(weights.state_dicts(content)):
        content = with_tensors(content, notes)
    if not any(weights.state_dicts(content)):
        held = "a tensor" if hasattr(content, "shape") else f"a {type(content).__name__}"
        raise DivergenceError(
            f"{path} holds {held}, with no model or weights in it. If it is the batch, pass it with --input."
        )
    if reference is None:
        command = f"divergence compare {path} --model model.py:Net"
        if path.with_name("config.json").is_file():
            command += f"\nOr name its Hugging Face folder: divergence compare {path.parent}"
        raise DivergenceError(f"{path} holds only weights. Name the code that builds the model:\n  {command}")
    fits, failures = [], []
    choices = code.model_choices(reference)
    for choice in choices:
        takes = code.parameters_of(choice.get())
        saved = {
            k: v for k, v in weights.saved_arguments(content).items() if k in takes and k not in arguments
        }
        try:
            built = code.build(choice, {**saved, **arguments})
            if framework_of(built.model) != "torch":
                raise DivergenceError(f"{path} is for PyTorch, and {choice} is not. Name the matching code.")
            loaded = Loaded(built.model, built.name, batch=built.batch)
            loaded.notes += notes + weights.load_into(
                unwrapped(loaded.model), content, str(path), str(choice)
            )
        except DivergenceError as error:
            failures.append(error)
            continue
        if saved:
            loaded.notes.append(f"The constructor got {listed(list(saved))} from the checkpoint.")
        loaded.description = f"{path.name} in {choice.short}"
        fits.append(loaded)
    if len(fits) == 1:
        return fits[0]
    raise failures[0] if len(choices) == 1 else code.ambiguous(choices)
