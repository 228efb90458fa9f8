"""Writes a case as a script that needs only torch. Its `check()` gives an error and that error's limit."""

from __future__ import annotations

import math
import re
import textwrap
from dataclasses import dataclass

from divergence.fixes import python_lines
from divergence.numerics.formats import FORMATS, coarsest
from divergence.numerics.limits import Limit, floors
from divergence.repro.calls import call_of
from divergence.repro.case import Case, literal
from divergence.repro.operands import Operand
from divergence.sides import plugins

RUNS = 30
_ONEDNN_ISA = {"default": "SSE41", "avx2": "AVX2", "avx512": "ALL"}
# The settings that bear on one op, where they are not PyTorch's defaults.
_SWITCHES = {"cpu": ("onednn=off",), "cuda": ("cudnn=off", "benchmark=on", "cudnn_deterministic=on")}
_MATMUL_FLAGS = {
    "cuda.matmul.allow_fp16_reduced_precision_reduction": "False",
    "cuda.matmul.allow_bf16_reduced_precision_reduction": "False",
    "cuda.matmul.allow_fp16_accumulation": "True",
}
_PRECISIONS = {
    "cuda": ("cudnn.conv", "cudnn.rnn", "cuda.matmul"),
    "cpu": ("mkldnn.conv", "mkldnn.rnn", "mkldnn.matmul"),
}

_RESULTS = """\
def results(tensors, reference=False):
    out = run(*tensors, reference=reference)
    out = [t for t in (out if isinstance(out, (tuple, list)) else [out]) if torch.is_tensor(t)]
    return [t.detach().cpu() for t in out{only}]
"""
_AGAINST_FLOAT64 = '''\
def wide(t, noise=0.0):
    if not (t.is_floating_point() or t.is_complex()):
        return t.cpu()
    t = t.cpu().to(torch.complex128 if t.is_complex() else torch.float64).contiguous()
    return t * (1 + noise * (2 * torch.rand(t.shape, dtype=torch.float64) - 1))


def errors(got, want):
    """The relative L2 error, and the worst element's. A stray inf or NaN makes them infinite."""
    gap = (wide(got) - want).abs().nan_to_num(torch.inf, torch.inf)
    gap[(wide(got) == want) | (wide(got).isnan() & want.isnan())] = 0
    size = want.abs().nan_to_num(0, 0) + 1e-150
    return (gap.norm() / size.norm()).item(), (gap / (size + size.square().mean().sqrt())).max().item()


def check():
    exact = results([wide(t) for t in inputs()], reference=True)
    # One {dtype} rounding of the inputs shows how far a sound kernel may stray.
    rounded = results([wide(t, noise=2**-{bits}) for t in inputs()], reference=True)
    found = []
    for got, want, moved in zip(results(inputs()), exact, rounded):
        if got.numel() and want.numel():
            (error, worst), (noise, worst_noise) = errors(got, want), errors(moved, want)
            found.append((error, max({rel:.2g}, {floors} * noise)))
            found.append((worst, max({worst:.2g}, {worst_floors} * worst_noise)))
    return max(found, key=lambda pair: pair[0] / pair[1])


if __name__ == "__main__":
    error, limit = check()
    print(f"torch {{torch.__version__}} on {{DEVICE}}{label}: error {{error:.3g}}, limit {{limit:.3g}}")
    print("FAIL" if error > limit else "OK")
    sys.exit(1 if error > limit else 0)
'''
_AGAINST_ITSELF = f"""\
def check():
    def bits():
        return torch.cat([t.flatten().contiguous().view(torch.uint8) for t in results(inputs())])

    first = bits()
    return sum(not torch.equal(bits(), first) for _ in range({RUNS})), 0


if __name__ == "__main__":
    changed, _ = check()
    print(f"torch {{torch.__version__}} on {{DEVICE}}: {{changed}} of {RUNS} reruns differ from the first")
    print("FAIL" if changed else "OK")
    sys.exit(1 if changed else 0)
"""


@dataclass(frozen=True)
class Draw:
    """Seeded stand-ins for the real tensors."""

    seed: int = 0
    within_bounds: bool = False  # uniform between the extremes, rather than normal


def used_operands(case: Case) -> list[Operand]:
    """The operands that the script reads. A public function has no use for a kernel's workspaces."""
    words = set(re.findall(r"(?<![\w.\"])\w+", "\n".join(call_of(case).lines)))
    made = {"out"} if "scaled_dot_product" in case.name else set()
    return [operand for operand in case.operands if operand.name in words - made]


def data(case: Case) -> bytes:
    """What the script with no `Draw` reads from the .bin file beside it."""
    return b"".join(operand.memory() for operand in used_operands(case))


def render(case: Case, draw: Draw | None) -> str:
    call, operands = call_of(case), used_operands(case)
    names = ", ".join(operand.name for operand in operands)
    isa = case.side.get("isa")
    head = [
        f'"""{_summary(case, draw)}\n"""\n',
        *(["import os"] if isa else []),
        "import sys\n",
        "sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))  # a crash is not the bug",
        *([f'os.environ["ATEN_CPU_CAPABILITY"] = "{isa}"'] if isa else []),
        *([f'os.environ["ONEDNN_MAX_CPU_ISA"] = "{_ONEDNN_ISA[isa]}"'] if isa else []),
        "\nimport torch",
        *(f"import {name}" for name in plugins.names()),
        *call.imports,
        f'\nDEVICE = "{case.side.device}"',
        *_settings(case),
    ]  # fmt: skip
    only = "" if case.op.varies else " if t.is_floating_point() or t.is_complex()"
    parts = [
        "\n".join(head) + "\n",
        _function("inputs()", [*_inputs(operands, draw), f"return [{names}]"]),
        _function(f"run({names}, reference)", call.lines),
        _RESULTS.format(only=only),
        _AGAINST_ITSELF if case.op.varies else _judge(case, operands),
    ]
    return "\n\n".join(parts)


def _function(signature: str, lines: list[str]) -> str:
    return f"def {signature}:\n" + "".join(f"    {line}\n" for line in lines)


def _inputs(operands: list[Operand], draw: Draw | None) -> list[str]:
    if draw:
        drawn = (line for operand in operands for line in operand.drawn(draw.within_bounds))
        return [f"torch.manual_seed({draw.seed})", *drawn]
    lines = ['with open(__file__[:-3] + ".bin", "rb") as file:', "    raw = bytearray(file.read())"]
    start = 0
    for operand in operands:
        lines += operand.loaded(start)
        start += len(operand.memory())
    return lines


def _judge(case: Case, operands: list[Operand]) -> str:
    asked = [literal(case.arguments.get("dtype")).removeprefix("torch.")]
    dtype = coarsest([*(o.array.dtype for o in operands if o.layout.shape), *asked]) or "float32"
    limit = Limit.nominal(dtype)
    if (stored := case.op.limit) and math.isfinite(stored.rel + stored.worst):
        limit |= stored
    return _AGAINST_FLOAT64.format(
        dtype=dtype, bits=min(FORMATS[dtype].mantissa + 1, 52), rel=limit.rel, worst=limit.worst,
        floors=floors(dtype), worst_floors=4 * floors(dtype), label=", TF32 emulated" * case.emulated,
    )  # fmt: skip


def _settings(case: Case) -> list[str]:
    settings, device = case.info.settings, case.side.device_type
    in_force = {f"{name}={value}" for name, value in settings.items()}
    switches = [switch for switch in (*_SWITCHES.get(device, ()), "deterministic=on") if switch in in_force]
    lines = [line for switch in switches for line in python_lines(switch, device)]
    if "deterministic=warn" in in_force:
        lines.append("torch.use_deterministic_algorithms(True, warn_only=True)")
    if device == "cuda":
        lines += [f"torch.backends.{k} = {v}" for k, v in _MATMUL_FLAGS.items() if settings.get(k) == v]
    # A fault beneath TF32 was found with TF32 off, and TF32's own error must not pass for it.
    if settings.get("tf32") == "on" and (case.blames_tf32 or case.op.varies or case.op.shortened):
        if settings.get("cuda.matmul.fp32_precision") == "tf32":
            lines.append('torch.set_float32_matmul_precision("high")')
        for name in _PRECISIONS.get(device, ()):
            if (value := settings.get(f"{name}.fp32_precision")) in ("tf32", "bf16", "ieee"):
                lines.append(f'torch.backends.{name}.fp32_precision = "{value}"')
    elif device == "cuda":
        lines += python_lines("tf32=off", device)
    if device == "cpu" and re.fullmatch(r"[1-9][0-9]{0,3}", threads := settings.get("threads", "")):
        lines.append(f"torch.set_num_threads({threads})")
    return lines


def _summary(case: Case, draw: Draw | None) -> str:
    op, device = f"aten.{case.name}", case.side.device_type
    if case.op.varies:
        claim = f"{op} on {device} gives different bits from run to run on the same inputs."
    elif case.emulated:
        claim = f"EMULATION of TF32 in {op}: this script does the rounding itself. It shows no PyTorch bug."
    elif case.op.overlap:
        claim = f"{op} on {device} gives other values when its source overlaps its target."
    elif case.op.overflow:
        claim = f"{op} on {device} overflows where float64 stays finite."
    else:
        claim = f"{op} on {device} is further from float64 than rounding explains."
    seen = [case.info.environment.get(name, "") for name in ("torch", "hardware")]
    version, hardware = (text if re.fullmatch(r"[\w .+@()-]{1,80}", text, re.ASCII) else "?" for text in seen)
    inputs = (
        "The inputs are synthetic." if draw else "The inputs are real, from the .bin file of the same name."
    )
    rest = (
        f"Seen with torch {version} on {hardware}. {inputs} "
        "Exit status: 1 while that is so, 0 when it is gone, 2 if the script cannot run."
    )
    return f"{claim}\n\n{textwrap.fill(rest, 100)}"
