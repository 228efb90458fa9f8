"""Writes down the ATen ops of one replayed call as a graph, from which a reproducer can be made."""

from __future__ import annotations

from typing import Any

import torch

from divergence.sides.torch import internals, tensors
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.ops import facts, map_values
from divergence.sides.torch.replay.inspector import plain_argument
from divergence.trace.schema import Graph, Op, Store, Stored

MOST_STEPS = 300


class GraphRecorder(internals.Mode):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store

    def on(self, capture: Capture) -> GraphRecorder:
        self._capture = capture
        self._known: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}  # by id: how a step refers to it
        self._inputs: list[Stored] = []
        self._differentiated: list[int] = []
        self._steps: list[Op] = []
        self._unused: dict[int, tuple[int, int]] = {}
        return self

    def graph(self) -> Graph | None:
        """Its results are those that no later op used. None if it is too long for a bug report."""
        if not 0 < len(self._steps) <= MOST_STEPS:
            return None
        return Graph(
            tuple(self._inputs), tuple(self._steps), tuple(self._unused.values()), tuple(self._differentiated)
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = facts(func), kwargs or {}
        if not self._capture.stack or len(self._steps) > MOST_STEPS:
            return func(*args, **kwargs)
        if op.name == "detach":  # autograd's, as it saves a tensor
            result = func(*args, **kwargs)
            if id(args[0]) in self._known:
                self._known[id(result)] = result, self._known[id(args[0])][1]
            return result
        with internals.unwatched():
            named = {**{name: value for (name, _), value in zip(op.parameters, args)}, **kwargs}
            arguments = map_values(named, self._argument)
        result, step = func(*args, **kwargs), len(self._steps)
        self._steps.append(Op(op.name, "forward", f"{op.name}.{op.overload}", arguments))
        for position, part in enumerate(result) if isinstance(result, tuple | list) else [(-1, result)]:
            if isinstance(part, torch.Tensor):
                self._known[id(part)] = part, {"step": step, "result": position}
                if position <= 0:  # the others are what a kernel saves for its backward pass
                    self._unused[id(part)] = step, position
        return result

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return plain_argument(value)
        if id(value) not in self._known:
            self._differentiated += [len(self._inputs)] * value.requires_grad
            self._known[id(value)] = value, {"tensor": len(self._inputs)}
            self._inputs.append(tensors.save(self._store, value, "input"))
        self._unused.pop(id(value), None)
        return self._known[id(value)][1]
