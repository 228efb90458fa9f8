"""The settings objects that a torch model holds."""

from __future__ import annotations

from torch import nn

from divergence.sides.configuration import Settings, attributes, public_settings
from divergence.sides.torch import internals
from divergence.terms import LABEL_IDS, LABEL_MAP, OF_A_MODEL

# Those of transformers and many others, diffusers, peft and Lightning.
_HOLDERS = ("config", "generation_config", "_internal_dict", "peft_config", "_hparams")
_ATTRIBUTES = (
    "prompts",
    "default_prompt_name",
    "truncate_dim",
)  # sentence-transformers keeps these on the model itself
_OF_LABELS = (LABEL_MAP, LABEL_IDS, "problem_type")
_SCORES_POSITIONS = "qa_outputs"  # its two scores are for the start and the end of an answer


def of_model(model: nn.Module) -> dict[str, Settings]:
    """By the class of the outermost layer that holds them."""
    found: dict[str, Settings] = {}
    seen: set[int] = set()
    for layer in model.modules():
        own = vars(layer)
        settings = public_settings({name: own[name] for name in _ATTRIBUTES if name in own})
        for name in (name for name in _HOLDERS if name in own and id(own[name]) not in seen):
            seen.add(id(own[name]))
            holders = attributes(own[name]).values() if name == "peft_config" else [own[name]]
            prefix = f"{name}." if name in ("generation_config", "peft_config") else ""
            for holder in holders:
                settings |= public_settings(attributes(holder), prefix)
        if settings:
            found.setdefault(
                OF_A_MODEL + internals.class_name(layer), _without_unused_labels(settings, layer)
            )
    return found


def _without_unused_labels(settings: Settings, model: nn.Module) -> Settings:
    """Every configuration has a label map, also where no layer scores labels. A detector scores one more."""
    heads = (layer for name, layer in model.named_modules() if not name.endswith(_SCORES_POSITIONS))
    sizes = {getattr(layer, "out_features", getattr(layer, "out_channels", 0)) for layer in heads}
    count = len(settings.get(LABEL_MAP, "").split())
    is_used = count > 0 and not sizes.isdisjoint((count, count + 1))
    return {
        key: value
        for key, value in settings.items()
        if not key.endswith(_OF_LABELS) or (is_used and key in _OF_LABELS)
    }
