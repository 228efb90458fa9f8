"""TorchScript's operations on Python values. Done in Python, so that lists and dicts stay mutable."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch


def _raise(message: str, kind: str | None = None) -> None:
    raise RuntimeError(f"{kind.rpartition('.')[2]}: {message}" if kind else message)


def _in_place(method: str) -> Callable[..., Any]:
    def run(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return run


def _same(value: Any) -> Any:
    return value


ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "prim::ListUnpack": _same,
    "prim::TupleUnpack": _same,
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": _same,
    "prim::unchecked_unwrap_optional": _same,
    "aten::_unwrap_optional": _same,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::Print": print,
    "prim::tolist": lambda tensor, *_: tensor.tolist(),
    "prim::device": operator.attrgetter("device"),
    "prim::data": operator.attrgetter("data"),
    "prim::ModuleContainerIndex": lambda modules, key: (
        getattr(modules, key) if isinstance(key, str) else list(modules.children())[key]
    ),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::format": lambda text, *values: text.format(*values),
    "aten::str": str,
    "aten::warn": lambda *_: None,
    "aten::wait": _same,
    "aten::dict": dict,
    "aten::is_scripting": lambda: True,
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::set_grad_enabled": torch.set_grad_enabled,
}

# Where the first operand is a list or a dict.
ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": _in_place(name)
        for name in ("append", "extend", "insert", "remove", "reverse", "clear", "update")
    },
    "aten::_set_item": _in_place("__setitem__"),
    "aten::Delete": operator.delitem,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::len": len,
    "aten::list": list,
    "aten::copy": lambda container: container.copy(),
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::mul": operator.mul,
    "aten::slice": lambda items, start, stop, step: items[start:stop:step],
    "aten::sort": lambda items, reverse: items.sort(reverse=reverse),
    "aten::pop": lambda container, *args: container.pop(*args),
    "aten::get": lambda mapping, *args: mapping.get(*args),
    "aten::setdefault": lambda mapping, *args: mapping.setdefault(*args),
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
}

_PYTHON_TYPES: dict[str, Any] = {
    "TensorType": torch.Tensor, "IntType": int, "FloatType": float, "BoolType": bool, "StringType": str,
    "NumberType": int | float, "ListType": list, "TupleType": tuple, "DictType": dict, "NoneType": type(None),
}  # fmt: skip


def is_instance(value: Any, kind: Any) -> bool:
    """`isinstance` for a TorchScript type."""
    if kind.kind() == "OptionalType":
        return value is None or is_instance(value, kind.getElementType())
    if kind.kind() == "ListType" and isinstance(value, list):
        return all(is_instance(item, kind.getElementType()) for item in value)
    if kind.kind() == "IntType" and isinstance(value, bool):
        return False
    return isinstance(value, _PYTHON_TYPES.get(kind.kind(), ()))
