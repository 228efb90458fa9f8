"""Puts saved weights into a model. A key that does not fit is an error, never skipped."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.formats import listed
from divergence.sides.torch import internals
from divergence.sides.torch.placing import LARGE_MODEL
from divergence.sides.torch.tensors import dtype_name, is_dense, is_wrapper

_WRAPPERS = ("module", "_orig_mod")
_USUAL = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights", "params")
_PLAIN = (bool, int, float, str, list, tuple, dict, type(None))

State = Mapping[str, Any]


def state_dicts(content: Any, place: str = "") -> Iterator[tuple[str, State]]:
    """Every mapping of names to tensors in a checkpoint, with its place. The usual places come first."""
    if not isinstance(content, Mapping) or place.count("/") > 2:
        return
    if any(isinstance(v, torch.Tensor) for v in content.values()) and all(
        isinstance(k, str) for k in content
    ):
        yield place, content
    for key in sorted(content, key=lambda key: _USUAL.index(key) if key in _USUAL else len(_USUAL)):
        if isinstance(key, str):
            yield from state_dicts(content[key], f"{place}/{key}".lstrip("/"))


def saved_arguments(content: Any) -> dict[str, Any]:
    """The constructor arguments that Lightning keeps in a checkpoint."""
    saved = content.get("hyper_parameters") if isinstance(content, Mapping) else None
    return {k: v for k, v in saved.items() if isinstance(v, _PLAIN)} if isinstance(saved, Mapping) else {}


def _bare(key: str) -> str:
    *layers, name = key.split(".")
    return ".".join([*(part for part in layers if part not in _WRAPPERS), name])


def _prefixes(keys: list[str]) -> list[str]:
    heads = (key.split(".")[:-1] for key in keys)
    found = {".".join(head[:end]) + "." for head in heads for end in (1, 2) if len(head) >= end}
    return sorted(found, key=lambda prefix: (prefix != "model.", len(prefix), prefix))


def _matched(state: State, wanted: list[str]) -> tuple[int, dict[str, str]]:
    """How many of the model's keys the best reading finds, and the model's name for each saved key in it."""
    real = {_bare(key): key for key in wanted}
    bare = {key: _bare(key) for key in state}
    readings = [{key: key for key in state}]
    for cut, add in [
        ("", ""),
        *((prefix, "") for prefix in _prefixes(list(bare.values()))),
        *(("", prefix) for prefix in _prefixes(list(real))),
    ]:
        moved = {key: add + name.removeprefix(cut) for key, name in bare.items() if name.startswith(cut)}
        readings.append({key: real.get(name, name) for key, name in moved.items()})
    names = set(wanted)
    return max(((len(names & set(r.values())), r) for r in readings), key=lambda pair: pair[0])


def _use_the_files_memory(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """A safetensors file is mapped, so the system can drop its pages. The model's own copy is freed."""
    for saved, held in pairs:
        is_alike = (
            is_dense(saved)
            and is_dense(held)
            and (saved.dtype, saved.stride()) == (held.dtype, held.stride())
        )
        if is_alike and isinstance(held, nn.Parameter) and held.is_cpu and torch.equal(saved, held):
            held.data = saved


def load_into(model: nn.Module, content: Any, file: str, code: str) -> list[str]:
    """Load a state_dict or checkpoint, and give notes on whatever was not one to one."""
    own = model.state_dict(keep_vars=True)
    found = [(place, state, *_matched(state, list(own))) for place, state in state_dicts(content)]
    place, state, count, names = max(found, key=lambda item: item[2])
    notes = []
    if others := [item[0] or "the top" for item in found if item[2] == count and item[0] != place]:
        notes.append(f"The weights are those under {place!r}; those under {listed(others)} were not used.")
    if renamed := [key for key, name in names.items() if key != name]:
        notes.append(f"{len(renamed)} saved keys were renamed to fit: {renamed[0]} is {names[renamed[0]]}.")
    # A flat checkpoint keeps its epoch and the like beside the weights.
    given: Any = OrderedDict(
        (name, state[key])
        for key, name in names.items()
        if name in own or isinstance(state[key], torch.Tensor)
    )
    if outside := [key for key in state if key not in names]:
        notes.append(f"Saved keys outside this model were not used: {listed(outside)}.")
    if not renamed:
        internals.copy_state_versions(state, given)
    pairs = {
        key: (saved, own[key])
        for key, saved in given.items()
        if isinstance(saved, torch.Tensor) and isinstance(own.get(key), torch.Tensor)
        and not nn.parameter.is_lazy(own[key])
    }  # fmt: skip
    misshapen = {
        key: f"{key} is {tuple(saved.shape)} in the file and {tuple(held.shape)} in the model"
        for key, (saved, held) in pairs.items()
        if saved.shape != held.shape
    }
    tied = {id(held) for _, held in pairs.values()}
    for key in misshapen:
        del given[key]
    try:
        # Copied into a float weight, a quantised one would compute in another way.
        is_quantised = any(is_wrapper(saved) for saved, _ in pairs.values())
        result = model.load_state_dict(given, strict=False, assign=is_quantised)
    except (RuntimeError, KeyError, TypeError) as error:
        detail = " ".join(str(error).split())[:300] or summary(error)
        raise DivergenceError(f"{file} does not fit {code}: {detail}\nCheck --model and --arg.") from None
    missing = [key for key in result.missing_keys if key not in misshapen and id(own.get(key)) not in tied]
    faults = {
        "Missing from the file": missing,
        "Not in the model": list(result.unexpected_keys),
        "Wrong shape": list(misshapen.values()),
    }
    if any(faults.values()):
        lines = "".join(f"  {title}: {listed(keys)}\n" for title, keys in faults.items() if keys)
        raise DivergenceError(
            f"{file} does not fit {code}.\n{lines}"
            "Name the class that was trained, and give its constructor's arguments with --arg NAME=VALUE."
        )
    if sum(saved.numel() * saved.element_size() for saved, _ in pairs.values()) >= LARGE_MODEL:
        _use_the_files_memory(pairs.values())
    if counters := [key for key in own if key not in given and key.endswith("num_batches_tracked")]:
        notes.append(f"The file lacks {listed(counters, 1)}; the model keeps its own count.")
    casts = {(saved.dtype, held.dtype) for saved, held in pairs.values() if saved.dtype != held.dtype}
    return notes + sorted(
        f"Weights saved as {dtype_name(a)} were converted to the model's {dtype_name(b)}." for a, b in casts
    )
