"""What we need of a back end: its tensors, gradients, compiler and settings."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from divergence.numerics.formats import Array
from divergence.spec import SideSpec, Switches

Tensor = Any
Ends = list[tuple[Tensor, Tensor]]  # where a backward pass starts: tensors, each with its gradient


class Backend(Protocol):
    """Each module of this package is one."""

    NAME: str
    SETTINGS: tuple[str, ...]  # those that a side may have, beyond what every Keras side may
    AT_START: tuple[str, ...]  # those among them that only a new process can change
    VARIABLES: tuple[str, ...]  # of the environment, that bear on the numbers

    def versions(self, side: SideSpec) -> dict[str, str]: ...

    def devices(self) -> list[str]:
        """By torch's names."""

    def card(self, side: SideSpec) -> str | None: ...

    def device_of(self, held: Any) -> str:
        """Where the value of a variable is."""

    def applied(self, side: SideSpec) -> AbstractContextManager[None]:
        """Run on the side's device with its flags, and put them back afterwards."""

    def shielded(self) -> AbstractContextManager[None]:
        """Leave the state that the back end keeps outside any model as it was."""

    def effective(self, side: SideSpec) -> dict[str, str]:
        """The settings in force right now."""

    def switches(self, side: SideSpec) -> Switches:
        """Those that can be tried on one layer, in this process."""

    def steadying_switches(self, side: SideSpec) -> Switches: ...

    def is_tensor(self, value: Any) -> bool: ...

    def is_concrete(self, tensor: Tensor) -> bool:
        """Whether it has values, as it has not inside a function that is being traced."""

    def version(self, tensor: Tensor) -> int | None:
        """It changes when the tensor is written to."""

    def to_array(self, tensor: Tensor) -> Array: ...

    def from_array(self, array: Array) -> Tensor: ...

    def detached(self, tensor: Tensor) -> Tensor: ...

    def tap(self, tensor: Tensor, values: Tensor | None, on_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        """A new tensor, with these values or else the same. Its gradient passes through `on_gradient`."""

    def gradients(
        self, function: Callable[[list[Tensor]], Ends], leaves: list[Tensor]
    ) -> list[Tensor | None]: ...

    def without_gradients(self) -> AbstractContextManager[Any]: ...

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Keep the compiler from rewriting a function of ours."""

    def eagerly(self) -> AbstractContextManager[Any]:
        """Step out of any function that is being traced."""


def named(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}")  # type: ignore[return-value]
