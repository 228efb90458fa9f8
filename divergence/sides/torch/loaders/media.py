"""Batches from `--text`, `--image` and `--audio`, as a Hugging Face model's own processors make them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.code import CodeReference
from divergence.sides.loading.formats import framework_of_file, listed, needs_extra
from divergence.sides.torch.language import library
from divergence.sides.torch.loaders import models
from divergence.sides.torch.loaders.huggingface import completed, opened
from divergence.sides.torch.trees import Batch
from divergence.spec import Source

_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")
_DECODED = 16  # the most tokens of its own that a decoder is given
_REMEDY = "Save it in the model's folder with save_pretrained, or pass the prepared tensors with --input."


def batch_of(model: nn.Module, source: Source, notes: list[str]) -> tuple[Batch, str]:
    """The batch, and where it came from. A Hugging Face model inside this one or the other prepares it."""
    failure = None
    for each in _candidates(model, source):
        if (owner := library.inside(each)) is None or not owner.name_or_path:
            continue
        try:
            given, origin = _prepared(owner, source, notes)
        except DivergenceError as error:
            failure = failure or error
        else:
            return (((), given) if owner is model else _as_arguments_of(model, given)), origin
    raise failure or DivergenceError(
        "--text, --image and --audio need a Hugging Face folder or id, which says how to prepare them. "
        "For this model, save the prepared tensors and pass --input."
    )


def _candidates(model: nn.Module, source: Source) -> Iterator[nn.Module]:
    yield model
    other = source.other
    if other and (CodeReference.parse(other.model) or framework_of_file(Path(other.model)) == "torch"):
        found = models.read(other, None).model
        yield from [found] if isinstance(found, nn.Module) else []


def _as_arguments_of(model: nn.Module, given: dict[str, Any]) -> Batch:
    """By name if the model has the library's names. Otherwise in order, with any mask second."""
    takes = inspect.signature(model.forward).parameters
    main, *others = sorted(given, key=lambda name: name not in _MAIN_INPUTS)
    if any(each.kind == each.VAR_KEYWORD for each in takes.values()) and (main in takes or len(takes) < 3):
        return (), given
    if main in takes:
        return (), {name: value for name, value in given.items() if name in takes}
    masks = [given[name] for name in others if "mask" in name]
    return (given[main], *(masks[:1] if any("mask" in name for name in list(takes)[1:2]) else ())), {}


def _prepared(model: Any, source: Source, notes: list[str]) -> tuple[dict[str, Any], str]:
    name = model.name_or_path
    takes, given, origins = inspect.signature(model.forward).parameters, {}, []
    for option, needed, values in (
        ("--text", {"input_ids"}, source.text),
        ("--image", {"pixel_values"}, source.image),
        ("--audio", {"input_features", "input_values"}, source.audio),
    ):
        if values and needed.isdisjoint(takes):
            raise DivergenceError(
                f"{type(model).__name__} takes {model.main_input_name}, so it has no use for {option}. "
                "Drop it for a seeded batch, or pass --input."
            )
    if source.image:
        with opened(name, "Running the image processor of", _REMEDY) as transformers:
            pictures = [_picture(Path(file), notes) for file in source.image]
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=source.trust)
            given.update(processor(images=pictures, return_tensors="pt"))
        origins.append(listed([os.path.basename(file) for file in source.image], 1))
    if source.audio:
        with opened(name, "Running the feature extractor of", _REMEDY) as transformers:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(
                name, trust_remote_code=source.trust
            )
            given.update(_features(extractor, source.audio, notes))
        origins.append(listed([os.path.basename(file) for file in source.audio], 1))
    if source.text:
        with opened(name, "Running the tokenizer of", _REMEDY) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=source.trust)
            if source.is_prompt and not model.config.is_encoder_decoder:
                tokenizer.padding_side = "left"  # new tokens come at the right
            given.update(_tokenized(tokenizer, model, list(source.text), notes))
        origins.append("--text")
    given = {
        key: t.to(model.dtype) if t.is_floating_point() else t for key, t in given.items() if key in takes
    }
    if not source.is_prompt:
        given = _with_the_rest(model, given, len(source.text or source.image or source.audio), notes)
    return given, "from " + " and ".join(origins)


def _with_the_rest(model: Any, given: dict[str, Any], rows: int, notes: list[str]) -> dict[str, Any]:
    if model.config.is_encoder_decoder and model.can_generate():
        given = {**given, "decoder_input_ids": _own_answer(model, given)}
        notes.append("The decoder was given the model's own greedy answer, as made on the CPU.")
    batch = completed(model, given, rows)
    if seeded := [key for key in batch if key not in given]:
        notes.append(f"The model also needs {listed(seeded)}, which got seeded values.")
    return batch


def _own_answer(model: Any, given: dict[str, Any]) -> torch.Tensor:
    """The ids that the decoder has read by its last step. `generate` itself may leave out their start."""
    seen: list[torch.Tensor] = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(ids)
        return scores

    options = {"max_new_tokens": _DECODED, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    with opened(model.name_or_path, "Generating decoder ids with", "Pass them with --input."):
        model.eval().generate(**given, **options, logits_processor=[note])
    return seen[-1].clone()


def _features(extractor: Any, files: tuple[str, ...], notes: list[str]) -> Any:
    rate = extractor.sampling_rate
    sounds = [_sound(Path(file), rate, notes) for file in files]
    # An extractor with a window of its own pads and cuts to that.
    if (window := getattr(extractor, "n_samples", None)) and max(map(len, sounds)) > window:
        notes.append(f"The sound was cut to the model's {window / rate:g} seconds.")
    return extractor(sounds, sampling_rate=rate, return_tensors="pt", **({} if window else {"padding": True}))


def _sound(path: Path, rate: int, notes: list[str]) -> np.ndarray:
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise needs_extra("--audio", "huggingface", error) from None
    try:
        with path.expanduser().open("rb") as file:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, RuntimeError) as error:
        said = getattr(error, "error_string", None) or summary(error)
        raise DivergenceError(
            f"{path} could not be read as sound ({said}). Name a WAV, FLAC, Ogg or MP3 file."
        ) from None
    if not samples.size:
        raise DivergenceError(f"{path} holds no sound. Name another recording.")
    if (own_rate, samples.shape[1]) != (rate, 1):
        notes.append(f"{path.name} was converted to one channel at {rate:,} Hz.")
    return samples.mean(1) if own_rate == rate else soxr.resample(samples.mean(1), own_rate, rate)


def _tokenized(tokenizer: Any, model: Any, texts: list[str], notes: list[str]) -> Any:
    if len(tokenizer) <= len(
        tokenizer.all_special_tokens
    ):  # what the library makes up for a folder with none
        raise ValueError("there is no vocabulary")
    if tokenizer.pad_token is None and len(texts) > 1:
        tokenizer.pad_token = tokenizer.eos_token
        notes.append("The tokenizer has no padding token, so the texts were padded with its end token.")
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1 << 20))
    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    if not min(lengths):
        raise DivergenceError("A --text gives no tokens. Write some words in it.")
    if max(lengths) > limit:
        notes.append(f"The text was cut to the model's {limit} tokens.")
    return tokenizer(
        texts,
        return_tensors="pt",
        padding=len(texts) > 1,
        truncation=True,
        max_length=min(limit, max(lengths)),
    )


def _picture(path: Path, notes: list[str]) -> Any:
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise needs_extra("--image", "huggingface", error) from None
    try:
        with Image.open(path.expanduser()) as picture:
            if picture.mode != "RGB":
                notes.append(f"{path.name} was converted from {picture.mode} to RGB.")
            return ImageOps.exif_transpose(picture).convert("RGB")
    except OSError as error:
        raise DivergenceError(
            f"{path} could not be read as a picture ({summary(error)}). Name a PNG or JPEG file."
        ) from None
