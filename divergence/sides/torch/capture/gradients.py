"""Observes and guides gradients at layer boundaries through autograd's own nodes.

Nothing is added to the graph, so the order of every sum, and with it every bit, stays as it was.
A *point* is a tensor that crossed a boundary. Each call that used it gives it one `grad`; autograd
adds these up to its total, which is what the guided pass replaces.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from divergence.sides.torch import internals
from divergence.sides.torch.distributed import added, is_dtensor
from divergence.sides.torch.tensors import is_dense
from divergence.terms import Slot

if TYPE_CHECKING:
    from divergence.sides.torch.capture.capture import Capture

# Whether `.to()` or `.contiguous()` makes a copy depends on the side, so copies are looked through.
# So is the node through which FSDP passes a layer's inputs unchanged.
_COPIES = ("CloneBackward0", "ToCopyBackward0", "RegisterPostBackwardFunctionBackward")
_NO_EDGE = GradientEdge(None, 0)  # type: ignore[arg-type]
_Edge = tuple[Any, int]
_Geometry = tuple[torch.Size, tuple[int, ...]]


def _origin(node: Any, output: int) -> _Edge:
    while node is not None and node.name() in _COPIES:
        node, output = node.next_functions[output]
    return node, output


def _reshaped(gradient: torch.Tensor, source: _Geometry, target: _Geometry) -> torch.Tensor:
    return gradient.new_empty_strided(*source).copy_(gradient).as_strided(*target)


@dataclass(eq=False)
class Point:
    number: int
    edge: GradientEdge  # where a gradient for the tensor can be fed in
    dtype: torch.dtype
    device: torch.device
    slots: list[Slot] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # what each call knows it as
    base: tuple[GradientEdge, _Geometry, _Geometry] | None = None  # for a view of a whole tensor
    moved: bool = False  # the view was changed in place, so its gradient arrives at its base
    producer: int = -1
    waiting: dict[int, int] = field(default_factory=dict)  # edges still to come from each call
    sums: dict[int, torch.Tensor] = field(default_factory=dict)
    last: tuple[torch.Tensor, int | None, int] | None = (
        None  # the latest `grad`, its version and its position
    )


class Gradients:
    def __init__(self, capture: Capture, keep_parameter_grads: bool) -> None:
        self._capture, self._calls, self._keep = capture, capture.recording.calls, keep_parameter_grads
        self._points: dict[_Edge, Point] = {}
        self._released: list[Point] = []
        self._starts: list[int] = []
        self._owners: list[int] = []
        self._handles: list[Any] = []

    @property
    def points(self) -> list[Point]:
        return list(self._points.values())

    def now_running(self, call: int) -> None:
        """Nodes made from here on belong to this call."""
        self._starts.append(internals.next_node_number())
        self._owners.append(call)

    def owner(self, node: Any) -> int:
        position = bisect_right(self._starts, internals.node_number(node))
        return self._owners[position - 1] if position and node.next_functions else -1

    def mark(self, tensor: torch.Tensor, slot: Slot, names: dict[int, str]) -> int | None:
        if not tensor.requires_grad or torch.is_inference_mode_enabled():
            return None
        if not (is_dense(tensor) or (is_dtensor(tensor) and slot.role != "param_grad")):
            return None
        edge = get_gradient_edge(tensor)
        origin = _origin(edge.node, edge.output_nr)
        point = self._points.get(origin)
        if point is None:
            point = self._points[origin] = Point(len(self._points), edge, tensor.dtype, tensor.device)
            point.producer = self.owner(origin[0])
            base = internals.view_base(tensor) if is_dense(tensor) else None
            if (
                base is not None
                and base.grad_fn
                and base.numel() == tensor.numel()
                and 0 not in tensor.stride()
            ):
                point.base = (
                    get_gradient_edge(base),
                    (base.shape, base.stride()),
                    (tensor.shape, tensor.stride()),
                )
        point.slots.append(slot)
        for call, name in names.items():
            point.names.setdefault(call, name)
        return point.number

    def attach(self, roots: Iterable[GradientEdge]) -> None:
        """Hook the graph below `roots`. Call it once the forward pass is over."""
        nodes = self._below(roots)
        for origin, point in list(self._points.items()):
            if origin[0] not in nodes and point.base:
                base = _origin(point.base[0].node, point.base[0].output_nr)
                if base[0] in nodes and base not in self._points:
                    self._points[base], point.moved = self._points.pop(origin), True
        for node in nodes:
            owner = self.owner(node)
            if owner < 0 or node.name() in _COPIES:
                continue
            found = ((i, self._points.get(_origin(*edge))) for i, edge in enumerate(node.next_functions))
            if edges := [(i, point) for i, point in found if point]:
                for _, point in edges:
                    point.waiting[owner] = point.waiting.get(owner, 0) + 1
                self._handles.append(node.register_hook(self._after(owner, edges)))
        for (node, output), point in self._points.items():
            if node in nodes:
                self._handles.append(node.register_prehook(self._before(point, output)))

    def _below(self, roots: Iterable[GradientEdge]) -> dict[Any, None]:
        nodes: dict[Any, None] = {}
        stack: list[Any] = [root.node for root in roots]
        while stack:
            node = stack.pop()
            if node is not None and node not in nodes:
                nodes[node] = None
                if self.owner(node) >= 0 or node.name() in _COPIES:
                    stack.extend(following for following, _ in node.next_functions)
        return nodes

    def _after(self, owner: int, edges: list[tuple[int, Point]]) -> Callable[..., None]:
        def hook(gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
            with self._capture.own_work(), torch.no_grad():
                for position, point in edges:
                    if (gradient := gradients[position]) is not None:
                        so_far = point.sums.get(owner)
                        point.sums[owner] = (
                            gradient if so_far is None else added(so_far, gradient.to(so_far.device))
                        )
                    point.waiting[owner] -= 1
                    if not point.waiting[owner] and owner != point.producer:
                        self._flush(point, owner)

        return hook

    def _flush(self, point: Point, owner: int) -> None:
        if (gradient := point.sums.pop(owner, None)) is not None:
            call = self._calls[owner]
            slot = Slot(call.layer, call.call, "grad", self._name(point, owner))
            position, _ = self._capture.emit_gradient(
                slot, self._as_marked(point, gradient), owner, point.number, None
            )
            point.last = gradient, internals.version(gradient), position

    def _name(self, point: Point, owner: int) -> str:
        if owner in point.names:
            return point.names[owner]
        layer = self._calls[owner].layer
        prefix = f"{layer}." if layer else ""
        if point.slots[0].role != "param_grad":
            return "/{}#{}:{}:{}".format(*point.slots[0])
        names = sorted((f"{slot.layer}.{slot.path}".lstrip(".") for slot in point.slots), key=len)
        return next((name.removeprefix(prefix) for name in names if name.startswith(prefix)), f"/{names[0]}")

    @staticmethod
    def _as_marked(point: Point, gradient: torch.Tensor) -> torch.Tensor:
        return _reshaped(gradient, *point.base[1:]) if point.moved and point.base else gradient

    def _before(self, point: Point, output: int) -> Callable[..., Any]:
        def hook(gradients: tuple[torch.Tensor | None, ...]) -> Any:
            if (total := gradients[output]) is None:
                return None
            new = None
            with self._capture.own_work(), torch.no_grad():
                new = self._total(point, total)
            if point.slots[0].role == "param_grad":
                return None if self._keep else (None,)  # recorded, so the memory can go
            return None if new is None else (*gradients[:output], new, *gradients[output + 1 :])

        return hook

    def _total(self, point: Point, total: torch.Tensor) -> torch.Tensor | None:
        """Record a point's total, and give its replacement.

        One device may go on to use an output inside the layer that made it, where another has a fused
        kernel. So the total leaves that use out, and the `whole_grad` beside it has it in.
        """
        inner = point.sums.pop(point.producer, None)
        for owner in list(point.sums):
            self._flush(point, owner)
        last, point.last = point.last, None
        same = (
            last[2]
            if last and last[0] is total and last[1] == internals.version(total) and inner is None
            else None
        )
        inner = None if inner is None else self._as_marked(point, inner.to(total))
        whole = self._as_marked(point, total)
        outer = whole if inner is None else added(whole, inner, -1)
        new = None
        for slot in point.slots:
            position, replacement = self._capture.emit_gradient(
                slot, outer, point.producer, point.number, same
            )
            same = position if same is None else same
            new = replacement if new is None else new
        if inner is not None:
            first = point.slots[0]
            slot = first._replace(role="whole_grad", path=f"{first.role}:{first.path}")
            _, replacement = self._capture.emit_gradient(slot, whole, point.producer, point.number, None)
            new = replacement if replacement is not None or new is None else new + inner
        if new is not None and point.moved and point.base:
            return _reshaped(new, point.base[2], point.base[1])
        return new

    def release(self) -> None:
        """Once the hooks are on, let go of the graph: a script may never run it backward."""
        self._released, self._points = list(self._points.values()), {}
        for point in self._released:
            point.edge = _NO_EDGE
            point.base = point.base and (_NO_EDGE, *point.base[1:])

    def forget_capture(self) -> None:
        """Once nothing more is to be recorded."""
        del self._capture

    def close(self) -> None:
        """Record what never reached its point, as under `torch.autograd.grad`, and let go of the graph."""
        with self._capture.own_work(), torch.no_grad():
            for point in [*self._points.values(), *self._released]:
                for owner in [owner for owner in point.sums if owner != point.producer]:
                    self._flush(point, owner)
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._points.clear()
        self._released.clear()
