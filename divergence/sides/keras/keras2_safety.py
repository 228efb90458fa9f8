"""Keras 2 unpickles, imports and calls what a file names. This refuses such a file before Keras sees it."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import needs_trust

_RUN_ANYTHING = (
    "Lambda", "__lambda__", "TensorFlowOpLayer", "ClassMethod", "InstanceMethod", "InstanceProperty",
    "TypeSpec", "CompositeTensor",
)  # fmt: skip
_ARITHMETIC = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|signal|image)\.\w+|reshape|concat|stack|unstack|split|shape"
    r"|cast|transpose|squeeze|expand_dims|tile|pad|gather|gather_nd|where|clip_by_value|identity|ones_like"
    r"|zeros_like|broadcast_to|repeat|reverse|roll|range|one_hot|einsum|tensordot|norm|stop_gradient"
    r"|convert_to_tensor|slice)"
)


def lacks(path: Path, name: str) -> DivergenceError:
    return DivergenceError(
        f"{path} needs the custom object {name}. Name the file that defines it, as in "
        "--model layers.py. A function that is not registered with Keras also needs --trust."
    )


def _mappings(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _mappings(part)


def check(path: Path, config: Any, keras: Any, own: dict[str, Any]) -> None:
    """`own` has the custom objects from the user's code."""
    for part in _mappings({**config, "compile_config": None} if isinstance(config, dict) else config):
        kind, inner = part.get("class_name"), part.get("config")
        if kind in _RUN_ANYTHING or any(key.endswith("_type") and part[key] == "lambda" for key in part):
            raise needs_trust(path, "holds a Lambda layer or another pickled object")
        function = inner.get("function") if isinstance(inner, dict) else None
        if function is not None and kind not in own and not _ARITHMETIC.fullmatch(str(function)):
            raise needs_trust(path, f"calls tf.{str(function)[:60]}")
        if isinstance(part.get("vocabulary"), str):
            raise needs_trust(path, "reads a vocabulary from a file that it names")
        if part.get("module") is not None:
            _check_import(path, part, keras, own)


def _check_import(path: Path, part: dict[str, Any], keras: Any, own: dict[str, Any]) -> None:
    is_function = part.get("class_name") == "function"
    name = str(part.get("config") if is_function else part.get("class_name"))
    registered = name if is_function else str(part.get("registered_name"))
    if keras.saving.get_registered_object(registered, own) is not None:
        return
    module = re.sub(r"^(tf_)?keras\b", "tf_keras", str(part["module"]))
    if is_function:
        is_known = (
            module in ("builtins", "tf_keras.activations")
            and name in vars(keras.activations)
            and name.islower()
        )
        is_known &= not name.startswith("_") and name not in ("get", "serialize", "deserialize")
    else:
        is_of_keras = re.fullmatch(r"tf_keras(\.\w+)*", module) and name.isidentifier()
        is_known = bool(is_of_keras) and inspect.isclass(getattr(importlib.import_module(module), name, None))
    if not is_known:
        raise lacks(path, name[:80])
