"""From what the user named as MODEL to a module, by way of the right reader."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch.loaders import (
    arrays,
    code,
    exported,
    huggingface,
    keras_models,
    pickles,
    torchscript,
    weights,
)
from divergence.sides.torch.loaders.code import CodeReference
from divergence.sides.torch.loaders.fitting import with_tensors
from divergence.sides.torch.loaders.formats import Format, identify, listed, needs_trust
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


def read(source: Source) -> Loaded:
    arguments = code.parse_arguments(source.arguments)
    reference = CodeReference.parse(source.model)
    path = Path(source.model).expanduser()
    hub = not reference and (path.is_dir() or huggingface.is_id(source.model))
    if source.code and (reference or hub):
        raise DivergenceError(
            f"--model is the code for a saved file, and {source.model} brings its own. Drop --model."
        )
    if reference:
        choices = code.model_choices(reference)
        if len(choices) > 1:
            raise _ambiguous(choices)
        return _built(choices[0], arguments)
    if hub:
        model, notes = huggingface.read(str(path) if path.is_dir() else source.model, source.trust, arguments)
        name = path.resolve().name if path.is_dir() else source.model
        return Loaded(model, f"{name} ({type(model).__name__})", notes)
    return _from_file(path, source, arguments)


def _ambiguous(choices: list[CodeReference]) -> DivergenceError:
    names = listed([choice.name for choice in choices], 8)
    return DivergenceError(f"{choices[0].where} has several models: {names}. Name one, as in {choices[-1]}.")


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) or keras_models.is_model(value)


def _built(reference: CodeReference, arguments: Mapping[str, Any]) -> Loaded:
    made = code.evaluate(reference, arguments)
    model, batch = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not is_model(model):
        raise DivergenceError(
            f"{reference} gives {type(model).__name__}, not a model. "
            "Name an nn.Module, its class, or a function that returns a module or (module, batch)."
        )
    return Loaded(model, reference.short, batch=batch)


def read_data(path: Path, kind: Format, trust: bool, module: Any = None) -> Any:
    """The content of a file that holds tensors or pickled objects."""
    if kind in (Format.NPY, Format.NPZ):
        return arrays.read_numpy(path)
    if kind is Format.SAFETENSORS:
        return arrays.read_safetensors(path)
    return pickles.read(path, kind, trust, module)


def _from_file(path: Path, source: Source, arguments: dict[str, Any]) -> Loaded:
    kind = identify(path)
    if kind in (Format.TORCHSCRIPT, Format.EXPORTED) and not source.trust:
        raise needs_trust(path, f"is {kind.value}, which holds code that torch cannot restrict")
    reference = CodeReference.of(source.code) if source.code else None
    module = reference.module() if reference else None
    if kind is Format.TORCHSCRIPT:
        model, anatomy = torchscript.read(path, path.read_bytes())
        loaded = Loaded(model, f"{path.name} (TorchScript)", anatomy=anatomy)
    elif kind is Format.EXPORTED:
        model, anatomy, example = exported.read(path)
        loaded = Loaded(model, f"{path.name} (torch.export)", example=example, anatomy=anatomy)
    elif kind in (Format.KERAS, Format.KERAS_H5):
        loaded = Loaded(keras_models.read(path, kind, source.trust, module), f"{path.name} (Keras)")
    else:
        content = None if kind is Format.KERAS_WEIGHTS else read_data(path, kind, source.trust, module)
        if (whole := _whole_module(content, path)) is None:
            return _from_weights(path, content, reference, arguments)
        loaded = whole
    if arguments:
        raise DivergenceError(f"{path} holds a whole model, so there is no constructor to call. Drop --arg.")
    return loaded


def _whole_module(content: Any, path: Path) -> Loaded | None:
    if is_model(content):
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
    keras = content is None and identify(path) is Format.KERAS_WEIGHTS
    if isinstance(content, dict) and not any(weights.state_dicts(content)):
        content = with_tensors(content, notes)
    if not keras and not any(weights.state_dicts(content)):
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
            loaded = _built(choice, {**saved, **arguments})
            if keras != keras_models.is_model(loaded.model):
                raise DivergenceError(
                    f"Only one of {path} and {choice} is for Keras. Name the matching code."
                )
            if keras:
                keras_models.load_weights(loaded.model, path, str(choice))
            else:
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
    raise failures[0] if len(choices) == 1 else _ambiguous(choices)
