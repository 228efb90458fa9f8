"""A side's settings as transformers would apply them. The library is imported by the model, never here."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from divergence.errors import DivergenceError, summary
from divergence.sides.patching import patched
from divergence.sides.torch import internals, tensors
from divergence.sides.torch.pieces import outside
from divergence.spec import SideSpec
from divergence.trace.schema import state_name


def is_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def inside(model: nn.Module) -> Any:
    """The model itself, or the outermost of its layers that is one of the library's. None if none is."""
    return next(filter(is_model, model.modules()), None)


def _outermost(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    found = {name: layer for name, layer in layers.items() if is_model(layer)}
    return outside(found, found)


@contextmanager
def quiet() -> Iterator[None]:
    log = sys.modules["transformers"].logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def kept_in_float32(layers: Mapping[str, nn.Module], dtype: str | None) -> set[str]:
    """The names of the state that `from_pretrained(dtype=...)` does not narrow."""
    kept: set[str] = set()
    if dtype is None or dtype not in ("float16", "bfloat16"):
        return kept
    for prefix, model in _outermost(layers).items():
        patterns = internals.modules_kept_in_float32(model, dtype == "float16")
        named = [re.compile(re.escape(pattern).replace(r"\*", ".*")) for pattern in patterns]
        own = {name for name in model.state_dict() if any(pattern.search(name) for pattern in named)}
        kept.update(
            state_name(prefix, name) for name in own | _built_in_float32(model, getattr(torch, dtype))
        )
    return kept


def _built_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    """What the constructor makes in float32 whatever the dtype, such as rotary frequencies."""
    with suppress(Exception), quiet(), torch.device("meta"):
        empty = internals.built_from_config(type(model), copy.deepcopy(model.config), dtype)
        state = [
            *empty.named_parameters(remove_duplicate=False),
            *empty.named_buffers(remove_duplicate=False),
        ]
        return {name for name, tensor in state if tensor.dtype == torch.float32}
    # A class of the user's own may need more than a configuration. No checkpoint sets these buffers.
    saved = model.state_dict()
    return {name for name, tensor in model.named_buffers() if name not in saved and tensors.is_float(tensor)}


def attention_of(layers: Mapping[str, nn.Module]) -> str | None:
    found = (getattr(model.config, internals.ATTENTION, None) for model in _outermost(layers).values())
    return next(filter(None, found), None)


def generator_of(model: Any) -> Any:
    """The Hugging Face model whose `generate` this one has: itself, or the one that peft has wrapped."""
    if type(model).__module__.startswith("peft.") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()
    return model if is_model(model) else None


def uses_cache(model: Any) -> str:
    """`on` or `off`, as its `generate` would by default."""
    options = getattr(generator := generator_of(model), "generation_config", None)
    return "on" if generator and getattr(options, "use_cache", None) is not False else "off"


class Attention:
    """The implementation that a side asks for, in force only within `applied()`."""

    def __init__(self, layers: Mapping[str, nn.Module], side: SideSpec) -> None:
        self._chosen: list[tuple[Any, str]] = []
        if (name := side.get("attention")) is None:
            return
        if not (models := _outermost(layers)):
            raise DivergenceError(
                "attention= is for Hugging Face models. For torch's own kernels, use sdpa=."
            )
        held = (getattr(layer, "config", None) for layer in layers.values())
        configs = list({id(c): c for c in held if internals.ATTENTION in getattr(c, "__dict__", {})}.values())
        before = [dict(vars(config)) for config in configs]
        try:
            with quiet():
                for model in models.values():
                    model.set_attn_implementation(name)
            self._chosen = [(config, getattr(config, internals.ATTENTION)) for config in configs]
        except (ValueError, ImportError, AttributeError) as error:
            raise DivergenceError(f"{side} cannot run: {summary(error)}\nTry attention=eager.") from None
        finally:
            for config, fields in zip(configs, before):
                vars(config).clear()
                vars(config).update(fields)
        if not any(chosen == name for _, chosen in self._chosen):
            raise DivergenceError(
                f"This model chooses its attention as it is built, so attention={name} cannot change it. "
                "Load it twice, with attn_implementation, and compare the two models."
            )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for config, name in self._chosen:
                stack.enter_context(patched(config, internals.ATTENTION, name))
            yield
