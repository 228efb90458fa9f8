"""Notes what a generating model picks at each step, and can make it take another side's tokens."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from divergence.numerics import sketch
from divergence.numerics.formats import MASK, Array
from divergence.sides.torch import internals, tensors, trees
from divergence.sides.torch.language.library import quiet
from divergence.sides.torch.trees import Batch
from divergence.trace.generation import Choice, Generation

_BEST = 8
_OPTIONS = (
    "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "guidance_scale", "eos_token_id", "use_cache",
)  # fmt: skip


_SEARCH_OPTIONS = (
    "num_beams", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty",
    "num_return_sequences", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p",
    "penalty_alpha", "max_new_tokens", "pad_token_id",
)  # fmt: skip


class Chooser:
    """A logits processor, as transformers calls them. `on_step` hears of each step that is noted."""

    def __init__(
        self, most: int, forced: list[list[int]] | None = None, on_step: Callable[[], None] = lambda: None
    ) -> None:
        self._most, self._forced, self._on_step = most, forced, on_step
        self._steps: list[list[Choice]] = []
        self._prompt_length = 0
        self.is_in_step = True  # each call has had one more token than the last

    @property
    def step(self) -> int:
        return len(self._steps)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = self.step
        self._prompt_length = self._prompt_length if step else ids.shape[-1]
        self.is_in_step &= step >= self._most or ids.shape[-1] == self._prompt_length + step
        if step >= self._most or not self.is_in_step:
            return scores
        with internals.unwatched():
            self._steps.append([_choice(row) for row in scores.detach().cpu().double()])
        self._on_step()
        if self._forced is None:
            return scores
        scores = scores.clone()
        for row, tokens in zip(scores, self._forced):
            if step < len(tokens):
                row.fill_(-torch.inf)[tokens[step]] = 0
        return scores

    def generation(self, model: Any, prompt: Batch, sequences: torch.Tensor | None = None) -> Generation:
        """`prompt` has the arguments of `generate`. `sequences` are its result, if it may have sampled."""
        asked = prompt[1]
        rows, ends = [list(row) for row in zip(*self._steps)], _end_tokens(model, asked)
        if sequences is not None:
            taken = sequences[:, self._prompt_length :].tolist()
            rows = [[replace(c, token=t) for c, t in zip(row, tokens)] for row, tokens in zip(rows, taken)]
        for number, row in enumerate(rows):
            tokens = self._forced[number] if self._forced else [choice.token for choice in row]
            del row[next((step + 1 for step, token in enumerate(tokens) if token in ends), len(tokens)) :]
        words = _words(getattr(model, "name_or_path", ""), {choice.token for row in rows for choice in row})
        return replace(described(model, prompt), rows=rows, words=words)


def described(model: Any, prompt: Batch) -> Generation:
    """The prompt and the options of a call of `generate`."""

    def options(names: tuple[str, ...]) -> dict[str, str]:
        return {
            name: _short(value) for name in names if (value := option(model, prompt[1], name)) is not None
        }

    given = [tensors.to_array(t) for _, t in trees.split(prompt)[1] if tensors.is_readable(t)]
    checksum = " ".join(sorted(sketch.checksum(a) for a in given if "int" in a.dtype))
    return Generation(prompt=checksum, options=options(_OPTIONS), search=options(_SEARCH_OPTIONS))


def _choice(scores: torch.Tensor) -> Choice:
    best = scores.nan_to_num(torch.inf, torch.inf, -torch.inf).topk(min(_BEST, len(scores)))
    allowed = scores.isfinite() & (scores > -MASK)
    centred = torch.where(allowed, scores - scores[allowed].mean(), torch.nan)  # a shift changes no choice
    drawn = sketch.sketch(Array.of(centred.float().numpy()))
    checksum = sketch.checksum(Array.of(scores.numpy()))
    return Choice(
        int(scores.argmax()), tuple(best.indices.tolist()), tuple(best.values.tolist()), drawn, checksum
    )


def option(model: Any, asked: dict[str, Any], name: str) -> Any:
    """An option of `generate`: from its arguments, their configuration, or the model's."""
    configs = asked.get("generation_config"), getattr(model, "generation_config", None)
    given = (asked.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in given if value is not None), None)


def _short(value: Any) -> str:
    """A list of tokens may be the user's own words, so only a digest of it is kept."""
    if isinstance(value, bool) or value == "never":
        return str(value)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return f"{value:g}" if isinstance(value, int | float) else f"list {zlib.crc32(repr(value).encode()):08x}"


def _end_tokens(model: Any, asked: dict[str, Any]) -> Collection[int]:
    ends = option(model, asked, "eos_token_id")
    return [] if ends is None else torch.as_tensor(ends).reshape(-1).tolist()


@lru_cache(4)
def _tokenizer(name: str) -> Any:
    """The one that was saved or downloaded with the model, if there is one."""
    with suppress(Exception), quiet():
        load = sys.modules["transformers"].AutoTokenizer.from_pretrained
        tokenizer = load(name, local_files_only=True, trust_remote_code=False)
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def _words(name: str, tokens: Collection[int]) -> dict[str, str]:
    tokenizer = _tokenizer(os.path.abspath(name) if os.path.isdir(name) else name) if name else None
    return {str(token): tokenizer.decode([token]) for token in tokens} if tokenizer is not None else {}
