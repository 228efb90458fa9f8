"""The names that a pickle may use without `--trust`. Nothing here is imported because a file asks for it."""

from __future__ import annotations

import argparse
import collections
import inspect
import pathlib
import sys
import types
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune, rnn

from divergence.sides.torch import internals

_FUNCTIONS = (
    "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu", "softplus",
    "softsign", "tanh", "sigmoid", "logsigmoid", "hardtanh", "hardswish", "hardsigmoid", "softmax",
    "log_softmax", "dropout", "interpolate", "normalize", "max_pool2d", "avg_pool2d", "cross_entropy",
    "mse_loss", "l1_loss",
)  # fmt: skip
_TORCH_FUNCTIONS = ("relu", "tanh", "sigmoid", "softmax", "sin", "cos", "exp", "abs")
_VALUES = (
    list, dict, tuple, int, float, str, bool, slice, range, frozenset, collections.defaultdict,
    argparse.Namespace, types.SimpleNamespace, rnn.PackedSequence, torch.torch_version.TorchVersion, np.dtype,
)  # fmt: skip
_ATTRIBUTE_DICTS = ("pytorch_lightning.utilities.parsing", "lightning_fabric.utilities.data",
                    "lightning.pytorch.utilities.parsing", "lightning.fabric.utilities.data")  # fmt: skip


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _path(*parts: str) -> str:
    return str(pathlib.PurePosixPath(*parts))


def hidden_types() -> list[type]:
    """Types whose instances a file may fill in, but which it cannot name or call."""
    return [np.ndarray, *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDUS")]


@cache
def standard_names() -> dict[str, Any]:
    hooks = [prune, *(sys.modules[f"torch.nn.utils.{name}"] for name in ("weight_norm", "spectral_norm"))]
    layers = [module for name, module in list(sys.modules.items()) if name.startswith("torch.nn.modules.")]
    classes = [
        value
        for module in (*layers, *hooks)
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and (issubclass(value, nn.Module) or module in hooks)
    ]
    classes += [nn.DataParallel, internals.hook_wrapper()]
    names: dict[str, Any] = {_name(value): value for value in (*classes, *_VALUES)}
    for function in (getattr(F, name) for name in _FUNCTIONS):
        names[f"{function.__module__}.{function.__name__}"] = function
    names.update({f"torch.{name}": getattr(torch, name) for name in _TORCH_FUNCTIONS})
    # NumPy's own constructors can make an array of object pointers from raw bytes, so these stand in.
    names["numpy.ndarray"] = _empty_array
    for core in ("numpy.core.multiarray", "numpy._core.multiarray"):
        names.update({f"{core}._reconstruct": _empty_array, f"{core}.scalar": _scalar})
    for module in ("pathlib", "pathlib._local"):
        names.update({f"{module}.{name}": _path for name in ("PosixPath", "WindowsPath")})
    names.update({f"{module}.AttributeDict": collections.OrderedDict for module in _ATTRIBUTE_DICTS})
    return names


def _lookup(module: types.ModuleType | None, name: str) -> Any:
    return vars(module).get(name) if module else None  # not getattr, which may import


def in_user_code(name: str, code: types.ModuleType | None) -> Any:
    """What a pickled name means in the `--model` code, whatever module it was pickled from."""
    home, _, attribute = name.rpartition(".")
    if code is None:
        return None
    own = _lookup(code, attribute)
    defined_here = getattr(own, "__module__", None) == code.__name__
    if home == "__main__" or (defined_here and _lookup(sys.modules.get(home), attribute) is None):
        return own
    if defined_here and home.rpartition(".")[2] == pathlib.Path(code.__file__ or "").stem:
        return own  # another file of the same name was imported first
    return _lookup(sys.modules.get(home), attribute)


def user_class(name: str, code: types.ModuleType | None) -> type | None:
    """A class that the `--model` code defines, or a layer from a library that this code uses."""
    found = in_user_code(name, code)
    if code is None or not isinstance(found, type):
        return None
    package = found.__module__.partition(".")[0]
    if package in ("torch", "divergence") or package in sys.stdlib_module_names:
        return None
    file = getattr(sys.modules.get(found.__module__), "__file__", None) or ""
    folder = pathlib.Path(code.__file__ or "/").parent
    beside = pathlib.Path(file).is_relative_to(folder) and "site-packages" not in file[len(str(folder)) :]
    if beside or found.__module__ == code.__name__:
        return found
    used = {
        (value.__name__ if inspect.ismodule(value) else str(value.__module__)).partition(".")[0]
        for value in (code, *vars(code).values())
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)
    }
    return found if package in used and issubclass(found, nn.Module) else None
