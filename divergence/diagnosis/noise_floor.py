"""One call in float64, and how far rounding alone can move its results."""

from __future__ import annotations

from collections.abc import Iterable

from divergence.numerics.formats import Array
from divergence.numerics.limits import Limit, floors
from divergence.numerics.measure import Difference, measure
from divergence.sides.opening import Session
from divergence.spec import Variant
from divergence.terms import CallKey, Slot
from divergence.trace.schema import is_kink

_NUDGE = 2.0**-20


def has_kinks(ops: Iterable[str]) -> bool:
    """Whether a layer has a kink behind other arithmetic, where the last bit can decide the way."""
    names = {op.rstrip("_") for op in ops}
    return len(names) > 1 and any(map(is_kink, names))


class Reference:
    """Raises ReplayError if the call cannot be run on its own."""

    def __init__(self, session: Session, key: CallKey, backward: bool) -> None:
        self._session, self._key, self._backward = session, key, backward
        self.values: dict[Slot, Array] = self._run(Variant(reference=True))

    def _run(self, variant: Variant) -> dict[Slot, Array]:
        return self._session.replay(self._key, variant, self._backward)

    def _shaken(self, dtype: str, amplitude: float = 1.0, seed: int = 0) -> dict[Slot, Array]:
        return self._run(Variant(reference=True, noise=dtype, amplitude=amplitude, seed=seed))

    def limits(
        self, differences: dict[Slot, Difference], dtype: str, kinks: bool, alike: bool = False
    ) -> dict[Slot, Limit]:
        """A multiple of each result's noise floor. `alike` says that both sides round to the same dtype."""
        slots = [slot for slot in differences if slot in self.values]
        if not slots:
            return {}

        def apart(
            a: dict[Slot, Array], b: dict[Slot, Array], multiple: int = floors(dtype)
        ) -> dict[Slot, Limit]:
            return {
                s: Limit.of_floor(measure(a[s], b[s]), multiple) if s in a and s in b else Limit()
                for s in slots
            }

        first = self._shaken(dtype)
        limits = apart(self.values, first)
        # What both sides lose alike, such as scores that a mask of -1e9 swallows, cannot set them apart.
        shared_loss = alike and any(limit.rel > 1 for limit in limits.values())
        if kinks or shared_loss:  # and one jump in the noise would inflate the floor
            second = self._shaken(dtype, seed=1)
            calmer = apart(first if shared_loss else self.values, second)
            limits = {slot: limits[slot] & calmer[slot] for slot in slots}
        limits = {slot: limit | Limit.nominal(dtype) for slot, limit in limits.items()}
        # Louder noise and its mirror image between them trip every jump that real rounding could.
        loud = max(2.0, floors(dtype) / 16)
        for amplitude in (loud, -loud) if kinks else ():
            if not all(limits[slot].admits(differences[slot]) for slot in slots):
                jumps = apart(first if shared_loss else self.values, self._shaken(dtype, amplitude), 2)
                limits = {slot: limits[slot] | jumps[slot] for slot in slots}
        return limits

    def gain(self) -> float:
        """How many times the call's own forward code magnifies a small error in its inputs."""
        nudge = Variant(reference=True, noise="float32", amplitude=_NUDGE * 2**24, nudge=True)
        moved = self._session.replay(self._key, nudge, False)
        found = (
            measure(self.values[slot], values).rel for slot, values in moved.items() if slot in self.values
        )
        return max(found, default=0.0) / (_NUDGE / 3**0.5)
