"""A PyTensor graph as a `Program`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import Array, coarsest
from divergence.sides import host
from divergence.sides.failures import raise_if_ours
from divergence.sides.loading.code import Built
from divergence.sides.loading.formats import listed
from divergence.sides.pytensor import graph
from divergence.sides.pytensor.graph import Subgraph, Variable
from divergence.sides.pytensor.passes import GraphLayout, PyTensorPass, SubgraphCall, gradients_of
from divergence.sides.sinks import Guide
from divergence.sides.taped.program import Batch, Optimizer, Ran, Rerun, Run, Values
from divergence.sides.taped.runner import TapedRunner
from divergence.sides.taped.tape import Tape
from divergence.spec import PYTENSOR_BACKENDS, Job, SideSpec, Source, Switches, Training
from divergence.terms import Slot
from divergence.trace.schema import Call, Inner, SideInfo, Store

_FORM = "Return (outputs, {input: value}), with a value for each input."


def load(source: Source | None, built: Built) -> PytensorProgram:
    if source and source.gives_batch:
        raise DivergenceError(f"A PyTensor graph takes its batch from its code, so drop that option. {_FORM}")
    if not isinstance(built.batch, Mapping):
        raise DivergenceError(f"{built.name} gives a PyTensor graph without its inputs. {_FORM}")
    return PytensorProgram(built)


def _numbered(names: list[str]) -> list[str]:
    """PyTensor lets several variables have one name."""
    return [f"{name}#{count}" if (count := names[:n].count(name)) else name for n, name in enumerate(names)]


class PytensorProgram:
    def __init__(self, built: Built) -> None:
        given, self.name, self.notes = built.model, f"{built.name} (PyTensor)", list[str]()
        if isinstance(given, dict):
            self._outputs = {str(key): variable for key, variable in given.items()}
        else:
            self._outputs = (
                {str(n): v for n, v in enumerate(given)} if isinstance(given, list | tuple) else {"": given}
            )
        everything = graph.in_order(list(self._outputs.values()))
        self._inputs = self._inputs_among(everything, built.batch)
        named = [v for v in everything if v.name and v.owner and graph.is_array(v)]
        named = [v for v in named if not v.name.endswith(".T")]  # PyTensor names a transpose by itself
        self._named = dict(zip(_numbered([variable.name for variable in named]), named))
        self.layers = ["", *self._named]
        self._weights = self._weights_by_first_user([v for v in everything if isinstance(v, SharedVariable)])
        self.weights = {slot: Array.of(np.array(v.get_value())) for v, slot in self._weights.items()}
        self.trainable = {slot for variable, slot in self._weights.items() if graph.is_float(variable)}
        self._batch = {
            Slot("", 0, "batch", path): _value(v, built.batch[v]) for v, path in self._inputs.items()
        }
        shapes = [f"{list(array.shape)} {array.dtype}" for array in self._batch.values()]
        self.batch_description = f"{listed(shapes, 4) or 'none'}, from the model's code"
        self._layouts: dict[tuple[str, ...], GraphLayout] = {}

    def _inputs_among(self, variables: list[Variable], values: Mapping[Variable, Any]) -> dict[Variable, str]:
        inputs = [v for v in variables if v.owner is None and not isinstance(v, Constant | SharedVariable)]
        if missing := [str(variable) for variable in inputs if variable not in values]:
            raise DivergenceError(f"The graph's input {listed(missing)} has no value. {_FORM}")
        if others := [str(v.type) for v in (*inputs, *self._outputs.values()) if not graph.is_array(v)]:
            raise DivergenceError(
                f"The graph takes or gives a {others[0]}. Only dense tensors can be compared."
            )
        return dict(zip(inputs, _numbered([variable.name or "input" for variable in inputs])))

    def _weights_by_first_user(self, shared: list[Variable]) -> dict[Variable, Slot]:
        pieces = self._pieces(self.layers)
        arrays = list(filter(graph.is_array, shared))
        paths = _numbered([variable.name or "shared" for variable in arrays])
        users = [next((name for name, piece in pieces.items() if v in piece.operands), "") for v in arrays]
        return {variable: Slot(user, 0, "state", path) for variable, user, path in zip(arrays, users, paths)}

    def _pieces(self, layers: Collection[str]) -> dict[str, Subgraph]:
        cuts = {name: variable for name, variable in self._named.items() if name in layers}
        return {
            name: Subgraph.between([other for other in cuts.values() if other is not variable], [variable])
            for name, variable in cuts.items()
        }

    def _layout(self, layers: Collection[str]) -> GraphLayout:
        """Kept, because its pieces are what compiled functions are cached by."""
        if (key := tuple(layers)) not in self._layouts:
            pieces = self._pieces(layers)
            root = Subgraph.between(
                [piece.results[0] for piece in pieces.values()], list(self._outputs.values())
            )
            self._layouts[key] = GraphLayout(self._inputs, self._weights, pieces, root, list(self._outputs))
        return self._layouts[key]

    def needs_process(self, side: SideSpec) -> bool:
        return False

    def runner(self, side: SideSpec, job: Job, store: Store) -> TapedRunner:
        if job.training:
            raise DivergenceError(
                "A PyTensor graph is compared forward and backward, not trained. Drop --steps."
            )
        return TapedRunner(self, side, job, store)

    def family(self, layer: str) -> set[str]:
        return set(self.layers)  # any layer may read any shared variable

    def require(self, side: SideSpec) -> None:
        host.refuse_other_settings(side, ("backend", "dtype", "hashseed", "python"), "PyTensor")
        if _backend(side) not in PYTENSOR_BACKENDS or side.get("dtype") not in (None, "float64"):
            raise DivergenceError(
                f"PyTensor cannot run on {side}. Give backend= one of {', '.join(PYTENSOR_BACKENDS)}, "
                "and dtype= only float64."
            )
        if side.device != "cpu":
            raise host.no_such_device(
                side, ["cpu"], "cpu+backend=python,cpu+backend=numba compares two linkers"
            )

    def describe(self, side: SideSpec) -> SideInfo:
        versions = {"pytensor": pytensor.__version__}
        if _backend(side) == "numba":
            import numba

            versions["numba"] = numba.__version__
        dtypes = [array.dtype for array in (*self.weights.values(), *self._batch.values())]
        return SideInfo(
            host.public_spec(side, "pytensor", pytensor.__version__),
            host.environment(versions, ["PYTHONHASHSEED"]),
            {"backend": _backend(side), "dtype": side.get("dtype") or "as given"},
            side.get("dtype") or coarsest(dtypes),
        )

    def batches(self, training: Training | None) -> list[Batch]:
        return [self._batch]

    def run(self, tape: Tape, run: Run) -> Ran:
        if self._batch.keys() - run.batch.keys():
            raise DivergenceError(
                "The trace lacks an input of this graph. Record it again in full, from this code."
            )
        try:
            with np.errstate(all="ignore"):
                return PyTensorPass(self._layout(run.layers), tape, run, _backend(run.side)).execute()
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            where = "The backward pass" if tape.recording.backward else f"{tape.failed or 'The graph'}"
            remedy = (
                "If only inference matters, pass --no-backward."
                if tape.recording.backward
                else "Check its inputs."
            )
            raise DivergenceError(f"{where} failed on {run.side}: {summary(error)}\n{remedy}") from error

    def replay(self, plan: SubgraphCall, rerun: Rerun) -> tuple[Values, Values]:
        backend, wide, given = _backend(rerun.side), rerun.side.get("dtype") == "float64", rerun.values
        operands = [given[slot].data for slot in plan.operands]
        totals = (given.get(slot.with_role("output_grad")) for slot in plan.results)
        seeds = {
            position: total.data for position, total in enumerate(totals) if total and rerun.differentiate
        }
        try:
            with np.errstate(all="ignore"):
                results = graph.forward(plan.piece, backend, wide)(*operands)
                gradients = gradients_of(plan.piece, backend, wide, operands, seeds)
        except Exception as error:
            raise_if_ours(error)
            raise ReplayError(summary(error)) from error
        own = {plan.operands[position]: gradient for position, gradient in gradients.items()}
        for slot, source in plan.handed_on.items():
            if sent_back := given.get(slot.with_role("input_grad")):
                own[source] = own.get(source, 0) + sent_back.data
        wanted = {slot: Array.of(np.asarray(own[slot])) for slot in rerun.differentiate if slot in own}
        return dict(zip(plan.results, map(Array.of, results))), wanted

    def optimisation_fault(self, run: Run, plain: Guide) -> Inner | None:
        return None

    def reference(self, side: SideSpec) -> SideSpec:
        return side.changed("dtype", "float64")

    def switches(self, side: SideSpec, call: Call) -> Switches:
        return ()

    def steadying_switches(self, side: SideSpec) -> Switches:
        return ()

    def optimizer(self, side: SideSpec, training: Training) -> Optimizer:
        raise NotImplementedError("`runner` refuses a training")


def _backend(side: SideSpec) -> str:
    return side.get("backend") or graph.default_backend()


def _value(variable: Variable, value: Any) -> Array:
    try:
        return Array.of(np.array(variable.type.filter(value, allow_downcast=True)))
    except (TypeError, ValueError) as error:
        raise DivergenceError(
            f"The value of {variable} does not fit it ({summary(error)}). Give one that does."
        ) from None
