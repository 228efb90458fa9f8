"""Hugging Face folders and model ids, with batches from their tokenizers and image processors."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.formats import identify, listed, needs_extra, needs_trust
from divergence.sides.torch.capture import draws
from divergence.sides.torch.failures import does_not_fit
from divergence.sides.torch.language.library import quiet
from divergence.sides.torch.trees import Batch

_TOKENS = 16
_PACKAGES = {"pil": "pillow", "pytorch": "torch"}
NO_SUCH_MODEL = "There is no such file or folder either. Check the name, the network and `hf auth login`."


class Read(NamedTuple):
    model: nn.Module
    notes: list[str]
    missing: list[str]  # the weights that the checkpoint lacks


@contextmanager
def opened(name: str, doing: str, remedy: str) -> Iterator[Any]:
    """The library, kept quiet, with its failures as messages."""
    try:
        import transformers
    except ImportError as error:
        raise needs_extra(f"{name}, as a Hugging Face model,", "huggingface", error) from None
    try:
        with quiet():
            yield transformers
    except (DivergenceError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise needs_trust(name, "comes with Python code of its own") from None
        if packages := _missing_packages(error):
            raise DivergenceError(
                f"{doing} {name} needs {' and '.join(packages)}.\nRun: pip install {' '.join(packages)}"
            ) from error
        raise DivergenceError(f"{doing} {name} failed: {summary(error)}\n{remedy}") from error


def _missing_packages(error: Exception) -> list[str]:
    """The library names them only in its message."""
    if not isinstance(error, ImportError):
        return []
    named = re.findall(r"requires the ([\w-]+) library|pip install ['\"`]?(\w[\w-]*)", str(error))
    packages = [(required or advised).lower() for required, advised in named]
    module = error.name.partition(".")[0] if isinstance(error, ModuleNotFoundError) and error.name else None
    return list(dict.fromkeys(_PACKAGES.get(name, name) for name in packages or filter(None, [module])))


def whole_model(name: str, trust: bool, arguments: dict[str, Any], kind: str | None = None) -> Read:
    """`kind` names a class of the library to load it as."""
    if os.path.isdir(name):
        if not Path(name, "config.json").is_file():
            raise DivergenceError(f"{name} is a folder with no config.json. Name the model file in it.")
        files = sorted(Path(name).glob("model*.safetensors")) or sorted(Path(name).glob("pytorch_model*.bin"))
        for file in files:
            identify(file)  # names a Git LFS pointer or an empty file
        remedy = "Check that the folder holds all that save_pretrained wrote."
    else:
        remedy = NO_SUCH_MODEL
    with opened(name, "Loading the Hugging Face model", remedy) as transformers:
        saved = transformers.PretrainedConfig.get_config_dict(name)[0]
        kernel = re.search(r'_implementation\w*": (?:\{[^}]*)?"([^"]*/[^"]*)"', json.dumps(saved))
        if kernel and not trust:
            raise needs_trust(name, f"asks for the kernel {kernel[1]}")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        model, report = _class(transformers, config, trust, kind).from_pretrained(
            name, trust_remote_code=trust, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
    wrong = sorted(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    if wrong:
        raise does_not_fit(name, model, wrong)
    unused = sorted(report["unexpected_keys"])
    notes = [f"Saved keys outside this model were not used: {listed(unused)}."] if unused else []
    return Read(model, notes, sorted(report["missing_keys"]))


def _class(transformers: Any, config: Any, trust: bool, wanted: str | None) -> Any:
    if wanted and wanted.startswith("AutoModel"):
        return getattr(transformers, wanted)
    name = wanted or next(iter(config.architectures or ()), "")
    remote = getattr(config, "auto_map", None) or {}
    for auto, target in remote.items() if trust else ():
        if auto.startswith("AutoModel") and str(target).endswith(f".{name}"):
            return getattr(transformers, auto)
    kind = getattr(transformers, name, None)
    fits = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if fits else transformers.AutoModel


def completed(model: Any, given: dict[str, Any], size: int) -> dict[str, Any]:
    """`given`, and seeded values for whatever else the model cannot run without."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision, text = (getattr(config, name, None) or config for name in ("vision_config", "text_config"))
    wanted = [] if given else [model.main_input_name]
    if hasattr(model, "get_image_features") and hasattr(model, "get_text_features"):  # two towers, as in CLIP
        wanted += ["input_ids", "pixel_values"]
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        wanted.append("decoder_input_ids")
    batch = dict(given)
    for name in (name for name in wanted if name not in batch):
        if name.endswith("input_ids"):
            length = min(_TOKENS, getattr(text, "max_position_embeddings", _TOKENS))
            batch[name] = _ids(model, name, (size, length))
            continue
        if name == "pixel_values":
            side = getattr(vision, "image_size", 224)
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            shape = [
                *frames,
                getattr(vision, "num_channels", 3),
                *([side] * 2 if isinstance(side, int) else side),
            ]
        elif name == "input_features" and hasattr(config, "num_mel_bins"):
            shape = [config.num_mel_bins, 2 * config.max_source_positions]
        elif name == "input_values":
            shape = [config.max_length, config.num_mel_bins] if hasattr(config, "num_mel_bins") else [16000]
        else:
            continue
        batch[name] = draws.normal(f"batch/{name}", (size, *shape)).to(model.dtype)
    return batch


def _ids(model: Any, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    config = getattr(model.config, "decoder", None) if name.startswith("decoder") else None
    ids = draws.integers(f"batch/{name}", shape, 0, (config or model.config.get_text_config()).vocab_size)
    end = getattr(model.config, "eos_token_id", None)
    if isinstance(end, int) and model.config.is_encoder_decoder and name == "input_ids":
        ids[ids == end] = 0 if end else 1  # these models read their answer at the one closing token
        ids[..., -1] = end
    return ids


def proposals(model: Any, shape: tuple[int, ...] | None) -> Iterator[Batch]:
    """Batches that the model's configuration suggests."""
    main = model.main_input_name
    if shape and main == "input_ids":
        yield (), completed(model, {main: _ids(model, main, shape)}, shape[0])
    elif shape:
        yield (), completed(model, {main: draws.normal("batch/0", shape).to(model.dtype)}, shape[0])
    else:
        # Audio is long. A classifier with no padding token takes only one row.
        for size in (1,) if main == "input_features" else (2, 1):
            if batch := completed(model, {}, size):
                yield (), batch
