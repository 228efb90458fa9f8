"""Generates greedily, by the model's own `generate` where it has one, and keeps some steps' arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.base import Prompting
from divergence.sides.patching import patched
from divergence.sides.torch import tensors, trees
from divergence.sides.torch.capture.boundaries import intercepted
from divergence.sides.torch.language.choices import Chooser
from divergence.sides.torch.language.library import generator_of, quiet, uses_cache
from divergence.sides.torch.trees import Batch
from divergence.spec import SideSpec
from divergence.trace.generation import Generation

# With these, a step is no longer one call of the model on one new token and a cache that grows.
_FOR_SPEED = (
    "cache_implementation",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
)
_ONLY_THE_LAST = ("logits_to_keep", "num_logits_to_keep")


def generate(
    model: Any, prompt: Batch, side: SideSpec, most: int, asked: Prompting
) -> tuple[Generation, dict[int, Batch]]:
    """Gives, for each step in `asked.keep`, the arguments with which the model was called."""
    chooser, kept = Chooser(most, asked.forced), dict[int, Batch]()

    def keep(_: str, layer: nn.Module, run: Callable[..., Any], batch: Batch) -> Any:
        if chooser.step in asked.keep and chooser.is_in_step:  # a later call before the choice replaces it
            kept[chooser.step] = trees.map_batch(batch, lambda _, tensor: tensor.clone())
        return run(*batch[0], **batch[1])

    generator = generator_of(model)
    options = getattr(generator, "generation_config", None)
    left_out = [name for name in _FOR_SPEED if getattr(options, name, None) not in (None, "dynamic")]
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(intercepted({"": generator or model}, keep, lambda _: None))
        for name in left_out:
            stack.enter_context(patched(options, name, None))
        if generator:
            prompt = (), _by_the_library(generator, prompt, side, most, chooser)
        else:
            _by_calling_it(model, prompt, side, most, chooser)
    if generator:
        whole = asked.whole or (side.get("cache") or uses_cache(model)) == "off"
        kept = {
            step: _from_the_prompt(b, prompt, whole) if whole or not step else b for step, b in kept.items()
        }
    generation = chooser.generation(generator or model, prompt)
    generation.left_out = left_out
    generation.options.pop("use_cache", None)  # here, that is the side's
    generation.arguments = [path for path, _ in trees.split(prompt, trees.map_batch)[1]]
    return generation, kept


def _by_the_library(model: Any, prompt: Batch, side: SideSpec, most: int, chooser: Chooser) -> dict[str, Any]:
    """Gives the prompt by its names."""
    if not model.can_generate():
        raise DivergenceError(
            f"{type(model).__name__} cannot generate. Load it with its language head, or drop --generate."
        )
    named = {**dict(zip(inspect.signature(model.forward).parameters, prompt[0])), **prompt[1]}
    named = {name: v for name, v in named.items() if isinstance(v, torch.Tensor) and name != "labels"}
    options: dict[str, Any] = {"use_cache": cache == "on"} if (cache := side.get("cache")) else {}
    options.update(max_new_tokens=most, do_sample=False, num_beams=1, num_return_sequences=1)
    with quiet():
        model.generate(**named, **options, logits_processor=[chooser])
    return named


def _by_calling_it(model: nn.Module, prompt: Batch, side: SideSpec, most: int, chooser: Chooser) -> None:
    """For a plain module from ids to logits. It has no cache, so each step reads all the tokens."""
    path, ids = next(iter(trees.split(prompt, trees.map_batch)[1]), ("", None))
    if ids is None or ids.dim() != 2 or tensors.is_float(ids):
        raise DivergenceError(
            "--generate needs a Hugging Face model, or one that takes rows of token ids first."
        )
    if side.get("cache"):
        raise DivergenceError(
            "Only a Hugging Face model generates with a cache here. Name that model itself, or drop cache=."
        )
    for _ in range(most):
        args, kwargs = prompt
        results = trees.split(model(*args, **kwargs))[1]
        logits = next((t for _, t in results if tensors.is_float(t) and t.dim() in (2, 3)), None)
        if logits is None or len(logits) != len(ids):
            raise DivergenceError("--generate needs a model that returns logits for each row. Drop it.")
        tokens = chooser(ids, (logits[:, -1] if logits.dim() == 3 else logits).float()).argmax(-1, True)
        prompt = _extended(prompt, path, ids.shape, tokens)
        ids = torch.cat([ids, tokens.to(ids)], 1)


def _extended(batch: Batch, ids: str, shape: torch.Size, tokens: torch.Tensor) -> Batch:
    """The ids get the new tokens, positions count on, and a mask repeats its last column."""

    def extend(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape != shape:
            return tensor
        new = tokens if path == ids else tensor[:, -1:] + 1 if "pos" in path else tensor[:, -1:]
        return torch.cat([tensor, new.to(tensor)], 1)

    return trees.map_batch(batch, extend)


def _from_the_prompt(batch: Batch, prompt: Batch, every_position: bool) -> Batch:
    """One step's call, changed so that an encoder runs in it too."""
    left_out = ("encoder_outputs", *(_ONLY_THE_LAST if every_position else ()))
    own = {name: value for name, value in batch[1].items() if name not in left_out}
    if "encoder_outputs" in batch[1]:
        own.update({name: value for name, value in prompt[1].items() if own.get(name) is None})
    return batch[0], own
