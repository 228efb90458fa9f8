"""The models of a script: which one a module belongs to, and which layers must run as one piece."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from divergence.sides.configuration import Settings
from divergence.sides.torch import configurations, distributed, internals, tensors, trees
from divergence.sides.torch.pieces import Compiled, calls_compiled_function, compiler_among, outside
from divergence.sides.torch.quantised import has_subclass_weights, is_packed
from divergence.sides.torch.subject import Cell, ModelStructure

T = TypeVar("T")


def alive(kind: type[T]) -> list[T]:
    """Every object of a class. Neither a module nor a parameter knows who holds it."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def has_weights(module: nn.Module) -> bool:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return False  # it is a weight, and reading that calls it
    packed = (is_packed(layer) or isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    first = next(module.parameters(), None)
    is_offloaded = (
        first is not None
        and first.is_meta
        and any(internals.offloaded_weights(layer) is not None for layer in module.modules())
    )
    return any(packed) if first is None else not first.is_meta or is_offloaded


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return list(_inner(module).named_children())


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside one that only distributes or checkpoints it, and then calls it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    children = vars(module).get(internals.CHILDREN)
    return next((children[n] for n in internals.WRAPPED if type(children) is dict and n in children), None)


def is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning reaches a step method through a stand-in for `forward`. That is no model call."""
    return getattr(vars(module).get("forward"), "__qualname__", "").endswith("<locals>.wrapped_forward")


def _inner(module: nn.Module) -> nn.Module:
    """A module without its wrappers, which do not count in names."""
    inner = wrapped_by(module)
    inner = internals.compiled_original(module) if inner is None else inner
    return module if inner is None else _inner(inner)


def named(module: nn.Module, name: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    seen = set() if seen is None else seen
    while (inner := wrapped_by(module)) is not None:
        module = inner
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in (
            () if is_packed(module) and not isinstance(module, nn.Sequential) else _children(module)
        ):
            yield from named(child, f"{name}.{key}" if name else key, seen)


class ObservedAnatomy(ModelStructure):
    """A model as its script runs it. Packed, quantised and sharded weights are read, and never written.

    `owner` is the largest module that holds it, which may be the one that shards its weights.
    """

    def __init__(self, owner: nn.Module) -> None:
        self.fsdp_shards = distributed.fsdp_shards(owner.modules())
        self._layers: dict[str, nn.Module] = {}
        self._unpacked: dict[int, dict[str, torch.Tensor]] = {}
        self._offloaded: dict[int, dict[str, torch.Tensor]] = {}

    def layers(self, model: nn.Module) -> dict[str, nn.Module]:
        self._layers = dict(named(model))
        return self._layers

    def compiled(self) -> dict[str, Compiled]:
        found = {name: compiler_among([layer]) for name, layer in self._layers.items() if is_sealed(layer)}
        return {name: Compiled(*how) for name, how in outside(found, found).items() if how}

    def cells(self, name: str, layer: nn.Module) -> Iterator[Cell]:
        layer = _inner(layer)
        if shards := self.fsdp_shards.get(id(layer)):  # never the whole weights that take their place
            others = (cell for cell in super().cells(name, layer) if cell.path not in shards)
            return chain((Cell(name, path, shards, path) for path in shards), others)
        if (stored := internals.offloaded_weights(layer)) is not None:  # on `meta` but for their own call
            own = self._offloaded.setdefault(id(layer), {})
            for cell in super().cells(name, layer):
                if cell.get().is_meta and cell.path not in own and cell.path in stored:
                    own[cell.path] = stored[cell.path]
            cells = (cell for cell in super().cells(name, layer) if not cell.path.startswith("_hf_hook"))
            return (Cell(name, c.path, own, c.path) if c.path in own else c for c in cells)
        if not (isinstance(layer, torch.jit.ScriptModule) or is_packed(layer) or has_subclass_weights(layer)):
            return super().cells(name, layer)
        if id(layer) not in self._unpacked:
            self._unpacked[id(layer)] = dict(_unpacked(layer))
        held = self._unpacked[id(layer)]
        return (Cell(name, path, held, path) for path in held)

    def is_saved(self, layer: nn.Module, cell: Cell) -> bool:
        return id(_inner(layer)) in self._unpacked or super().is_saved(_inner(layer), cell)


def _unpacked(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    own: Any = {**dict(layer.named_parameters(recurse=False)), **dict(layer.named_buffers(recurse=False))}
    if is_packed(layer) and not isinstance(layer, nn.Sequential):
        own = dict(layer.state_dict())
    waiting = trees.split(own)[1]
    for path, tensor in waiting:
        if tensors.is_wrapper(tensor):
            inner = ((name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
            waiting += [(f"{path}.{name}", part) for name, part in inner if isinstance(part, torch.Tensor)]
        else:
            yield path, tensor


def is_sealed(layer: nn.Module) -> bool:
    """Whether watching a layer's insides would change how it runs, or could not be done."""
    if isinstance(layer, torch.jit.ScriptModule) or internals.compiled_original(layer) is not None:
        return True
    is_quantised = is_packed(layer) and not isinstance(layer, nn.Sequential)
    return (
        is_quantised
        or has_subclass_weights(layer)
        or bool(internals.uncompiled_attributes(layer).keys() & internals.CALLED)
        or calls_compiled_function(layer)
    )


@dataclass(frozen=True)
class Found:
    """A module that the script calls, and its place in the largest module that holds it."""

    module: nn.Module
    owner: nn.Module
    prefix: str  # its name there
    name: str  # the owner's class, numbered if the script has several


class Models:
    """It keeps no model alive."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._owners: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._kinds: Counter[str] = Counter()
        self._settings: dict[str, dict[str, Settings]] = {}  # by the model's name

    def configuration(self) -> dict[str, Settings]:
        """As it is now. For a model that is gone, as it was at its first call."""
        self._settings.update((name, configurations.of_model(owner)) for owner, name in self._owners.items())
        found: dict[str, Settings] = {}
        counts: Counter[str] = Counter()
        for holder, settings in (item for own in self._settings.values() for item in own.items()):
            counts[holder] += 1
            found[f"{holder} {counts[holder]}" if counts[holder] > 1 else holder] = settings
        return found

    def find(self, module: nn.Module, alone: bool) -> Found:
        """A module that was asked for by name stands `alone`, whatever holds it."""
        owner = module if alone else self._owner(module)
        if owner not in self._owners:
            kind = internals.class_name(owner)
            self._kinds[kind] += 1
            self._owners[owner] = f"{kind} {self._kinds[kind]}" if self._kinds[kind] > 1 else kind
            self.names.append(self._owners[owner])
            self._settings[self.names[-1]] = configurations.of_model(owner)
        prefix = next(name for name, layer in named(owner) if _inner(layer) is _inner(module))
        return Found(module, owner, prefix, self._owners[owner])

    def _owner(self, module: nn.Module) -> nn.Module:
        def holds(candidate: nn.Module) -> bool:
            return any(_inner(layer) is _inner(module) for _, layer in named(candidate))

        if known := [owner for owner in self._owners if holds(owner)]:
            return known[0]
        built = [each for each in alive(nn.Module) if internals.CHILDREN in vars(each)]
        held = {id(child) for each in built for child in each.children()}
        holders = [_inner(each) for each in built if id(each) not in held and holds(each)]
        owner = max(
            holders,
            key=lambda each: (sum(1 for _ in each.modules()), internals.class_name(each)),
            default=module,
        )
        return module if owner is _inner(module) else owner


def named_in(outer: nn.Module, name: str) -> nn.Module | None:
    """The module that `--module` means: by its name in `outer`, or by its class."""
    return next((layer for path, layer in named(outer) if name in (path, internals.class_name(layer))), None)
