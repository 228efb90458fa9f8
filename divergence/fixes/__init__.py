"""Settings and cures as the lines of Python that have the same effect in the user's own program."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from divergence.errors import DivergenceError
from divergence.fixes import keras_lines, torch_lines
from divergence.spec import CHOICES, KERAS_BACKENDS, ONEDNN_ISA, SideSpec

_WIDTH = 65
_VARIABLES = {"hashseed": "PYTHONHASHSEED", "isa": "ATEN_CPU_CAPABILITY"}


@dataclass(frozen=True)
class Fix:
    """A cure that was run on the whole model. Its lines are made afresh from it, never read from a file."""

    switch: str
    side: int
    modules: tuple[tuple[str, str | None], ...] = ()  # each layer to change, and the dtype that it hands on
    of: str = "outputs"  # what was measured: the worst output, or all the parameters' "gradients"
    before: float = 0.0
    after: float = 0.0

    @property
    def is_by_layer(self) -> bool:
        """Whether it changes some layers, rather than a flag."""
        return self.switch.startswith(("dtype=", "layout=", "compile="))

    def lines(self, side: str, backend: str | None = None) -> list[str]:
        """They need `torch` and `model`. `backend` is that of a model that is not torch's own."""
        device = re.split(r"\W", side)[0]
        if not self.is_by_layer or (backend and self.switch.startswith("compile=")):
            return python_lines(self.switch, device, backend)
        if self.switch == "compile=off":
            names = [name for name, _ in self.modules]
            return [*torch_lines.UNCOMPILED.splitlines(), *_for_each(names, "keep_uncompiled(name)")]
        if self.switch == "layout=contiguous":
            return [
                *torch_lines.CONTIGUOUS.splitlines(),
                *_for_each([name for name, _ in self.modules], "contiguous(name)"),
            ]
        if (wide := self.switch.removeprefix("dtype=")) not in CHOICES["dtype"]:
            return []
        if backend:
            return keras_lines.widening(wide) + _for_each([name for name, _ in self.modules], "widen(name)")
        lines = torch_lines.WIDEN.format(wide=wide, device=device).splitlines()
        for result in (None, *CHOICES["dtype"]):
            names = [name for name, dtype in self.modules if dtype == result]
            lines += _for_each(names, f"widen(name, torch.{result})" if result else "widen(name)")
        return lines


def _for_each(names: list[str], call: str) -> list[str]:
    if len(names) < 2:
        return [call.replace("(name", f"({name!a}", 1) for name in names]
    rows = [f"for name in [{names[0]!a},"]
    for name in names[1:]:  # a line may break only between names
        if len(f"{rows[-1]} {name!a},") > _WIDTH:
            rows.append(" " * 7)
        rows[-1] += f" {name!a},"
    rows[-1] = rows[-1].removesuffix(",") + "]:"
    return [*rows, f"    {call}"]


def unquantised_lines(scheme: str, names: list[str], formats: Mapping[str, str]) -> list[str]:
    """Lines that quantise the float `model` as before, all but these layers. `formats` are by class."""
    if scheme not in torch_lines.QUANTISE:
        return []
    kept = ["keep = set()  # `model` is the float model", *_for_each(names, "keep.add(name)")]
    return [*kept, *torch_lines.quantising(scheme, formats)]


def excluding_lines(nodes: list[str]) -> list[str]:
    """The list for ONNX Runtime's quantiser."""
    return [
        "# Quantise the float file again, and pass this list.",
        "nodes_to_exclude = []",
        *_for_each(nodes, "nodes_to_exclude.append(name)"),
    ]


def python_lines(switch: str, device_type: str, backend: str | None = None) -> list[str]:
    """The lines for `tf32=off`, or for several settings joined by `+`.

    They need `torch`. A setting that must precede Python's start is a comment. What is no valid setting
    gives no lines, so a stranger's result cannot put code of its own in front of the user.
    """
    try:
        side = SideSpec.parse(f"{device_type}+{switch}")
    except DivergenceError:
        return []
    return [line for name, value in side.settings for line in _lines(name, value, side.device_type, backend)]


def _lines(name: str, value: str, device_type: str, backend: str | None) -> list[str]:
    if name == "isa" and backend not in (None, "torch"):
        return [f"# Start Python with ONEDNN_MAX_CPU_ISA={ONEDNN_ISA[value]} in its environment."]
    if name in _VARIABLES:
        return [f"# Start Python with {_VARIABLES[name]}={value} in its environment."]
    if name == "optimise":
        level = "DISABLE_ALL" if value == "off" else f"ENABLE_{value.upper()}"
        return [
            "import onnxruntime as ort",
            "options = ort.SessionOptions()  # for your InferenceSession",
            f"options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_{level}",
        ]
    if name == "int8":
        return [
            "import onnxruntime as ort",
            "options = ort.SessionOptions()  # for your InferenceSession",
            f"options.add_session_config_entry('session.x64quantprecision', '{int(value == 'exact')}')",
        ]
    if backend is None:
        return torch_lines.of_setting(name, value, device_type)
    if backend == "torch":
        return ["import torch", *torch_lines.of_setting(name, value, device_type)]
    return keras_lines.of_setting(name, value, backend) if backend in KERAS_BACKENDS else []
