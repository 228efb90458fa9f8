"""The settings of a model's configuration, a tokenizer or a scheduler, as text that may be made public.

A user's script must be the first to import NumPy, so nothing here does.
"""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Mapping
from typing import Any

from divergence.sides.private_values import digest, is_common_choice, is_secret_name, is_secret_number
from divergence.terms import LABEL_IDS, LABEL_MAP

Settings = dict[str, str]
# Where a thing came from, and how it is loaded, stored or logged.
_NO_EFFECT = re.compile(
    r"""^_ | version$ | (^|_)(path|dir|file|files|hash|revision|class)$ | ^output_ | ^return_(dict|tensors)
    | ^(architectures|auto_map|auto_mapping|backend|deprecation_warnings|device|dtype|from_slow
        |inference_mode|init_inputs|is_local|local_files_only|task_specific_params|torch_dtype
        |trust_remote_code|use_cache|use_fast|verbose)$""",
    re.VERBOSE,
)
# The keys under these are names of settings too. Those of any other mapping may be the user's data.
_NESTED = re.compile(r"(config|kwargs|parameters|scaling|size)$")
_MOST_ITEMS, _DEEPEST = 8, 3


def attributes(holder: Any) -> Mapping[Any, Any]:
    """Without running any of its code."""
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})


def public_settings(values: Mapping[Any, Any], prefix: str = "") -> Settings:
    found: Settings = {}
    for key, value in values.items():
        if not (isinstance(key, str) and key.isidentifier()) or _NO_EFFECT.search(key):
            continue
        if is_secret_name(key) and not isinstance(value, bool):
            continue
        if key == LABEL_MAP and isinstance(value, Mapping):
            by_id = sorted(value.items(), key=lambda item: str(item[0]).zfill(12))
            found[prefix + key] = " ".join(digest(str(label)) for _, label in by_id)
        elif key == LABEL_IDS and isinstance(value, Mapping):
            by_id = sorted(value.items(), key=lambda item: str(item[1]).zfill(12))
            found[prefix + key] = " ".join(digest(str(label)) for label, _ in by_id)
        elif _NESTED.search(key) and attributes(value) and prefix.count(".") < _DEEPEST:
            found |= public_settings(attributes(value), f"{prefix}{key}.")
        elif (text := _as_text(value)) is not None:
            found[prefix + key] = text
    return found


def _as_text(value: Any) -> str | None:
    """None for what is no plain data, such as a tensor."""
    if isinstance(value, enum.Enum):
        return _as_text(value.value)
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, int | float):
        is_large = isinstance(value, int) and is_secret_number("", value)
        return f"{value:.0e}" if is_large else f"{value:.12g}"
    if isinstance(value, str):
        return repr(str(value)) if is_common_choice(value) else f"text {digest(value)}"
    if isinstance(value, set):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return f"[{', '.join(_as_text(item) or '?' for item in value)}]"
    if isinstance(value, list | tuple | Mapping):
        items = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else value
        return f"list {digest(json.dumps(items, default=lambda item: type(item).__name__, skipkeys=True))}"
    return None
