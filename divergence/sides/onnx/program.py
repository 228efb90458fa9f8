"""An ONNX file as a `Program`: node by node with no optimisation, and as a whole with the side's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from divergence.errors import DivergenceError, ReplayError, summary
from divergence.numerics.formats import DTYPES, Array, coarsest
from divergence.numerics.padding import Padding
from divergence.sides import host
from divergence.sides.failures import raise_if_ours
from divergence.sides.onnx import batches, graph, int8_overflow, optimisation, quantised, runtime
from divergence.sides.onnx.graph import Node
from divergence.sides.sinks import Guide
from divergence.sides.taped.program import Batch, Optimizer, Ran, Rerun, Run, Values
from divergence.sides.taped.runner import TapedRunner
from divergence.sides.taped.tape import Tape
from divergence.spec import Job, SideSpec, Source, Switches, Training
from divergence.terms import Slot
from divergence.trace.schema import Call, Inner, Quantisation, SideInfo, Store, state_name

_DRAWING = ("Random", "Bernoulli", "Multinomial")
_IN_PYTHON_LOOPS = (
    "MaxPool",
    "AveragePool",
    "LpPool",
    "Resize",
    "ConvTranspose",
    "GridSample",
)  # of the reference
_MOST_IN_LOOPS = 50_000  # elements


@dataclass(frozen=True)
class NodeCall:
    node: Node
    operands: dict[str, Slot]


class OnnxProgram:
    def __init__(self, source: Source, need_batch: bool) -> None:
        if source.code or source.arguments:
            raise DivergenceError(
                f"{source.model} is an ONNX model, which needs no code. Drop --model and --arg."
            )
        self._path = Path(source.model).expanduser()
        self._model = model = graph.read(self._path)
        self.name, self.notes, self.trainable = f"{self._path.name} (ONNX)", list[str](), set[Slot]()
        self._sessions: dict[tuple[object, ...], Any] = {}
        self._is_seeded = False
        self._constants = graph.initial_values(model)
        self._inputs = [value for value in model.graph.input if value.name not in self._constants]
        self._nodes = self._without_constants()
        self.layers = ["", *self._nodes]
        outputs = {value.name for value in model.graph.output}
        self._quantised = quantised.Chains(self._nodes, self._constants, outputs).ends()
        self._drawing = [node for node in self._nodes.values() if node.op_type.startswith(_DRAWING)]
        self._slots: dict[str, Slot] = {}
        for layer, node in self._nodes.items():
            for position, name in enumerate(graph.operands(node)):
                if getattr(self._constants.get(name), "dtype", np.dtype(object)).name in DTYPES:
                    self._slots.setdefault(name, Slot(layer, 0, "state", f"input {position}"))
        self.weights = {slot: Array.of(self._constants[name]) for name, slot in self._slots.items()}
        self._batch, self.batch_description = batches.of_source(source, self._inputs, need_batch)

    def _without_constants(self) -> dict[str, Node]:
        """The nodes by name. What depends on no input is computed once, and counts as a weight."""
        nodes: dict[str, Node] = {}
        for node in self._model.graph.node:
            is_fixed = all(name in self._constants for name in graph.operands(node))
            if is_fixed and not node.op_type.startswith(_DRAWING) and not quantised.is_quantised(node):
                self._constants.update(self._explained_node(node, self._constants, SideSpec(), keep=False))
            else:
                name = (node.name or node.output[0]).lstrip(
                    "/"
                ) or node.op_type  # or reports would take it for a path
                nodes[name if name not in nodes else f"{name}#{len(nodes)}"] = node
        return nodes

    def needs_process(self, side: SideSpec) -> bool:
        return False

    def runner(self, side: SideSpec, job: Job, store: Store) -> TapedRunner:
        if job.share_draws:
            self._seed_draws()
        if job.train:
            raise DivergenceError("An ONNX model keeps the mode that it was exported in. Drop --train.")
        return TapedRunner(self, side, job, store)

    def _seed_draws(self) -> None:
        """A new session then makes the same draws on every side, in the whole graph as in the node alone."""
        self._is_seeded = bool(self._drawing)
        for number, node in enumerate(self._drawing):
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("seed", float(number + 1)))

    def family(self, layer: str) -> set[str]:
        names = graph.operands(self._nodes[layer]) if layer else []
        return {self._slots[name].layer for name in names if name in self._slots}

    def require(self, side: SideSpec) -> None:
        host.refuse_other_settings(side, runtime.SETTINGS, "an ONNX model")
        runtime.provider(side)

    def describe(self, side: SideSpec) -> SideInfo:
        provider = runtime.provider(side)
        settings = {"backend": "onnxruntime", "provider": provider, "optimise": runtime.level(side)}
        settings["tf32"] = "on" if provider.startswith("CUDA") and side.get("tf32") != "off" else "off"
        return SideInfo(
            host.public_spec(side, "onnxruntime", onnxruntime.__version__),
            host.environment({"onnxruntime": onnxruntime.__version__, "onnx": onnx.__version__}, ()),
            settings,
            coarsest(array.dtype for array in self.weights.values()) or "float32",
            forward_only="an ONNX model",
        )

    def batches(self, training: Training | None) -> list[Batch]:
        return [self._batch]

    def _run_node(
        self, node: Node, values: dict[str, Any], side: SideSpec, keep: bool = True
    ) -> dict[str, Any]:
        given = {name: values[name] for name in graph.operands(node)}
        outputs = [name for name in node.output if name]
        fixed = {name: given.pop(name) for name in quantised.signed_weights(node, given, self._constants)}
        key = (
            id(node),
            side,
            *((getattr(v, "dtype", None), getattr(v, "shape", None)) for v in given.values()),
        )
        session = self._sessions.get(key)
        if session is None:
            weights = [onnx.numpy_helper.from_array(value, name) for name, value in fixed.items()]
            alone = graph.part(self._model, [node], given, outputs, weights).SerializeToString()
            # An overflow of int8 products would pass for the cost of quantising. The whole graph shows it.
            own_side = side.changed("optimise", "off").changed("int8", "exact" if fixed else "fast")
            session = runtime.session(alone, own_side, runtime.level(own_side), is_whole=False)
            # On a GPU, each session would hold a pool of memory.
            if (
                keep
                and runtime.provider(side).startswith("CPU")
                and not (self._is_seeded and node.op_type.startswith(_DRAWING))
            ):
                self._sessions[key] = session
        return dict(zip(outputs, session.run(outputs, given)))

    def _explained_node(
        self, node: Node, values: dict[str, Any], side: SideSpec, keep: bool = True
    ) -> dict[str, Any]:
        try:
            return self._run_node(node, values, side, keep)
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            is_custom = node.domain not in ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
            remedy = (
                "No library of custom ops is loaded. Export it with standard ops."
                if is_custom
                else "Check the batch."
            )
            raise DivergenceError(
                f"The node {node.name!r} ({node.op_type}) of {self._path.name} failed on {side}: "
                f"{summary(error)}\n{remedy}"
            ) from error

    def _whole(self, inputs: dict[str, Any], side: SideSpec) -> dict[str, Any]:
        try:
            if self._is_seeded:
                self._sessions[side,] = runtime.session(
                    self._model.SerializeToString(), side, runtime.level(side)
                )
            elif (side,) not in self._sessions:
                self._sessions[side,] = runtime.session(str(self._path), side, runtime.level(side))
            names = [value.name for value in self._model.graph.output]
            return dict(zip(names, self._sessions[side,].run(names, inputs)))
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            raise DivergenceError(
                f"{self._path.name} failed as a whole on {side}: {summary(error)}\n"
                "Try that side with optimise=off."
            ) from error

    def run(self, tape: Tape, run: Run) -> Ran:
        ran, places = Ran([None]), dict[str, int]()
        values = {
            **self._constants,
            **{name: _plain(run.weights[slot]) for name, slot in self._slots.items()},
        }

        def cross(role: Any, path: str, name: str) -> Any:
            if not isinstance(values[name], np.ndarray) or values[name].dtype.name not in DTYPES:
                return values[name]  # a sequence, or strings
            place, replacement, _ = tape.cross(role, path, Array.of(values[name]), places.get(name))
            if name not in places:
                places[name], values[name] = place, _plain(replacement) if replacement else values[name]
            return _plain(replacement) if replacement else values[name]

        tape.begin(Call("", 0, "graph"))
        inputs = batches.fitted(run.batch, self._inputs)
        values.update({name: value for name, (_, value) in inputs.items()})
        if "attention_mask" in inputs and (mask := inputs["attention_mask"][1]).ndim == 2:
            tape.recording.padding = Padding.of_mask(mask)
        for name, (path, _) in inputs.items():
            cross("input", path, name)
        if run.as_shipped:
            values.update(self._whole({name: values[name] for name in inputs}, run.side))
        for layer, node in {} if run.as_shipped else self._nodes.items():
            if layer not in run.layers:
                values.update(self._explained_node(node, values, run.side))
                continue
            names = graph.operands(node)
            slots = {
                name: self._slots.get(name) or Slot(layer, 0, "input", str(n)) for n, name in enumerate(names)
            }
            weights = [slot for slot in slots.values() if slot.role == "state"]
            tape.begin(_call(layer, node, weights, self._quantised.get(layer)))
            ran.plans.append(NodeCall(node, slots))
            given = {
                name: cross("input", s.path, name) if s.role == "input" else values[name]
                for name, s in slots.items()
            }
            values.update(made := self._explained_node(node, given, run.side))
            for position, name in enumerate(made):
                cross("output", str(position or ""), name)
            tape.end()
        outputs = self._model.graph.output
        for value in outputs:
            if not isinstance(
                cross("output", value.name if len(outputs) > 1 else "", value.name), np.ndarray
            ):
                tape.skip(f"output {value.name}", "it is no tensor", essential=True)
        tape.end()
        return ran

    def replay(self, plan: NodeCall | None, rerun: Rerun) -> tuple[Values, Values]:
        if plan is None or not all(slot in rerun.values for slot in plan.operands.values()):
            raise ReplayError("it works on something that is no tensor")
        node, given = plan.node, {name: _plain(rerun.values[slot]) for name, slot in plan.operands.items()}
        outputs = [name for name in node.output if name]
        try:
            if not rerun.side.get("dtype"):
                results = list(self._run_node(node, given, rerun.side).values())
            elif node.op_type in _IN_PYTHON_LOOPS and next(iter(given.values())).size > _MOST_IN_LOOPS:
                raise ReplayError("it is too large for ONNX's reference implementation")
            else:
                with np.errstate(all="ignore"):
                    results = ReferenceEvaluator(graph.part(self._model, [node], given, outputs)).run(
                        None, given
                    )
        except DivergenceError:
            raise
        except Exception as error:
            raise_if_ours(error)
            raise ReplayError(summary(error)) from error
        return {
            Slot(*rerun.key, "output", str(n or "")): Array.of(np.asarray(r))
            for n, r in enumerate(results)
            if not isinstance(r, list)
        }, {}

    def optimisation_fault(self, run: Run, plain: Guide) -> Inner | None:
        inputs = {name: value for name, (_, value) in batches.fitted(run.batch, self._inputs).items()}
        if any(map(quantised.is_quantised, self._nodes.values())):  # fused, they round in other places
            ends = {layer: self._nodes[layer] for layer in self._nodes if layer in self._quantised}
            return int8_overflow.first(self._model, ends, plain, inputs, run.side)
        return optimisation.first_fault(self._model, self._nodes, plain, inputs, run.side)

    def reference(self, side: SideSpec) -> SideSpec:
        return SideSpec().changed("dtype", "float64")

    def switches(self, side: SideSpec, call: Call) -> Switches:
        return ()

    def steadying_switches(self, side: SideSpec) -> Switches:
        return (("threads", "1"),)

    def optimizer(self, side: SideSpec, training: Training) -> Optimizer:
        raise NotImplementedError("a side with no backward pass is never trained")


def _plain(array: Array) -> np.ndarray:
    return np.ascontiguousarray(array.values()).reshape(array.shape)


def _call(layer: str, node: Node, weights: list[Slot], quantisation: Quantisation | None) -> Call:
    simple = (a for a in node.attribute if a.type in (a.INT, a.FLOAT, a.INTS) and len(a.ints) <= 8)
    return Call(
        layer,
        0,
        node.op_type,
        builtin=True,
        arguments={a.name: str(onnx.helper.get_attribute_value(a)) for a in simple},
        ops=[node.op_type.lower().replace("maxpool", "max_pool")],
        uses=[state_name(slot.layer, slot.path) for slot in weights],
        source=graph.scope(node) and f"exported from {graph.scope(node)}",
        quantisation=quantisation,
    )
