"""From a stored finding to a case. The file may be a stranger's, so every word of it is checked here."""

from __future__ import annotations

import keyword
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from divergence.errors import DivergenceError
from divergence.numerics.formats import DTYPES
from divergence.repro.operands import Operand, OperandLayout, number
from divergence.spec import SideSpec
from divergence.trace.reader import Trace
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Op, SideInfo

_NAME = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,79}")
_NOT_COMPUTING = re.compile(r"file|save|load|print|warn|assert|storage")
# Text reaches an op only by these keywords, so that none can be given a file name.
_TEXT_PARAMETERS = (
    "approximate", "reduce", "rounding_mode", "mode", "padding", "UPLO", "driver", "side", "ord", "norm",
)  # fmt: skip
_CONSTANTS = {
    *DTYPES, "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d",
}  # fmt: skip
_TAKEN = ("torch", "DEVICE", "reference", "raw")  # names that the script itself uses
# Arguments that repeat a size of the operands.
_SIZES = ("N", "C", "normalized_shape", "bias_sizes", "input_size", "input_sizes", "size")


@dataclass(frozen=True)
class Code:
    """An argument that is script text already, with its counterpart in the float64 reference."""

    text: str
    wide: str
    is_tensor: bool = False


@dataclass(frozen=True)
class Case:
    """One op call. Arguments are None, numbers, plain words, `Code` or lists of them."""

    name: str
    overload: str
    arguments: dict[str, Any]
    operands: tuple[Operand, ...]
    op: Op
    side: SideSpec
    info: SideInfo
    blames_tf32: bool

    @property
    def emulated(self) -> bool:
        return self.blames_tf32 and self.info.settings.get("tf32") == "emulate"

    @property
    def elements(self) -> int:
        return sum(math.prod(operand.layout.shape) for operand in self.operands)

    def resized(self, sizes: dict[int, int]) -> Case:
        """Change sizes wherever they occur, so that dimensions that were equal stay equal."""

        def changed(value: Any) -> Any:
            return [changed(item) for item in value] if isinstance(value, list) else sizes.get(value, value)

        operands = tuple(operand.resized(sizes) for operand in self.operands)
        arguments = {name: changed(v) if name in _SIZES else v for name, v in self.arguments.items()}
        if "HxW" in arguments:
            arguments["HxW"] = math.prod(operands[0].layout.shape[2:])
        return replace(self, arguments=arguments, operands=operands)


def literal(value: Any, wide: bool = False) -> str:
    if isinstance(value, Code):
        return value.wide if wide else value.text
    if isinstance(value, list):
        return f"[{', '.join(literal(item, wide) for item in value)}]"
    return number(value) if isinstance(value, float) else repr(value)


def _has_operands(finding: Finding) -> bool:
    return bool(finding.op and finding.op.operands and all(stored.ref for stored in finding.op.operands))


def choose(result: Result, wanted: int | None) -> int:
    """A finding's number, counted from 1. By default a real fault comes before a harmless TF32 one."""
    findings = result.findings
    if not findings:
        raise DivergenceError(
            f"{result.path} has no finding, so there is nothing to reproduce. Give a result that diverged."
        )
    if wanted is None:
        ranks = [(not (_has_operands(f) or f.graph), f.allowed, f.reason == "tf32") for f in findings]
        return ranks.index(min(ranks)) + 1
    if not 1 <= wanted <= len(findings):
        raise DivergenceError(f"{result.path} has no finding {wanted}. Give 1 to {len(findings)}.")
    return wanted


def unfit(what: str) -> DivergenceError:
    return DivergenceError(
        f"The result holds {what}, which repro will not put in a script. "
        "Attach the report instead: divergence report RESULT.h5 --markdown ticket.md"
    )


def checked_name(text: str, what: str) -> str:
    if not _NAME.fullmatch(text) or keyword.iskeyword(text):
        raise unfit(f"the {what} {text[:60]!r}")
    return text


def checked_op(op: Op) -> tuple[str, str]:
    name, _, overload = op.overload.partition(".")
    if _NOT_COMPUTING.search(checked_name(name, "op name")):
        raise unfit(f"the op {name}")
    return name, checked_name(overload, "overload name")


def of_finding(trace: Trace, result: Result, position: int) -> Case:
    finding, sides = result.findings[position - 1], result.header.sides
    op, which = finding.op, f"Finding {position} (layer {finding.layer!r}, cause {finding.cause})"
    if op is None or not op.overload:
        raise DivergenceError(
            f"{which} is not the fault of one op, so a script has nothing to call. "
            f"See what to change: divergence report {result.path}"
        )
    if not _has_operands(finding):
        raise DivergenceError(
            f"{which} was stored without its operands. "
            "Run divergence compare with the model, or record the traces without --light."
        )
    name, overload = checked_op(op)
    if not sides or finding.side not in (None, *range(len(sides))):
        raise unfit("a finding on a side that it does not describe")
    info = sides[-1 if finding.side is None else finding.side]
    reader = Arguments(trace, op)
    arguments = {
        checked_name(key, "parameter name"): reader.read(key, value) for key, value in op.arguments.items()
    }
    if not reader.operands:
        raise unfit("an op that takes no tensor")
    return Case(
        name, overload, arguments, _with_overlap(reader.operands, op), op,
        SideSpec.parse(info.spec), info, finding.reason == "tf32",
    )  # fmt: skip


def _with_overlap(operands: list[Operand], op: Op) -> tuple[Operand, ...]:
    if op.overlap:
        first, second = sorted(op.overlap)
        if (
            not 0 <= first < second < len(operands)
            or operands[first].array.dtype != operands[second].array.dtype
        ):
            raise unfit("an overlap of operands that it does not have")
        operands[second] = replace(operands[second], view_of=operands[first].name)
        operands[first] = replace(operands[first], view=operands[second])
    return tuple(operands)


class Arguments:
    def __init__(self, trace: Trace, op: Op) -> None:
        self._trace, self._op = trace, op
        self.operands: list[Operand] = []

    def read(self, parameter: str, value: Any, suffix: str = "") -> Any:
        match value:
            case True if parameter == "half_to_float":
                return Code("True", "False")
            case None | bool() | int() | float():
                return value
            case str() if parameter in _TEXT_PARAMETERS and re.fullmatch(r"[A-Za-z_]{1,20}", value):
                return value
            case list() if not suffix:
                return [self.read(parameter, item, f"_{i}") for i, item in enumerate(value)]
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"tensor": int(position)} if 0 <= position < len(self._op.operands):
                return self.tensor(("x" if parameter == "self" else parameter) + suffix, position)
            case {"torch": str(word)} if word in _CONSTANTS:
                wide = "float64" if "float" in word else "complex128" if "complex" in word else word
                return Code(f"torch.{word}", f"torch.{wide}")
            case {"torch": str(word)} if parameter == "device":
                return Code('"cpu"' if word == "cpu" else "DEVICE", '"cpu"')
        raise unfit(f"the argument {parameter}={str(value)[:60]!r}")

    def tensor(self, name: str, position: int) -> Code:
        stored = self._op.operands[position]
        layout = OperandLayout(stored.shape, stored.strides, stored.offset)
        possible = len(layout.steps) == len(layout.shape) and min((*layout.steps, layout.offset)) >= 0
        if stored.dtype not in DTYPES or not possible:
            raise unfit("a tensor of an unknown type or an impossible layout")
        while name in _TAKEN or any(operand.name == name for operand in self.operands):
            name += "_"
        self.operands.append(Operand.of(name, self._trace.get(stored), layout))
        return Code(name, name, is_tensor=True)
