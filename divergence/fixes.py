"""Settings and cures as the lines of Python that have the same effect in the user's own program."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass

from divergence.errors import DivergenceError
from divergence.spec import CHOICES, SideSpec

_FLAGS = {
    "cudnn": "torch.backends.cudnn.enabled = {}",
    "benchmark": "torch.backends.cudnn.benchmark = {}",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic = {}",
    "onednn": "torch.backends.mkldnn.enabled = {}",
    "deterministic": "torch.use_deterministic_algorithms({})",
    "fastpath": "torch.backends.mha.set_fastpath_enabled({})",
}
_ATTENTION = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
_VARIABLES = {"hashseed": "PYTHONHASHSEED", "isa": "ATEN_CPU_CAPABILITY"}
_WIDEN = """\
def cast(v, to):
    if isinstance(v, (tuple, list)):
        return getattr(v, "_make", type(v))([cast(i, to) for i in v])
    if isinstance(v, dict):
        return type(v)({{key: cast(v[key], to) for key in v}})
    is_float = torch.is_tensor(v) and v.is_floating_point()
    return v.to(to) if is_float else v
def widen(name, result=torch.{wide}, wide=torch.{wide}):
    layer = model.get_submodule(name).to(wide)
    run = torch.autocast("{device}", enabled=False)(layer.forward)
    def forward(*args, **kw):
        return cast(run(*cast(args, wide), **cast(kw, wide)), result)
    layer.forward = forward"""
_CONTIGUOUS = """\
def contiguous(name):
    layer = model.get_submodule(name)
    layer.to(memory_format=torch.contiguous_format)
    layer.register_forward_pre_hook(lambda _, args: tuple(
        v.contiguous() if torch.is_tensor(v) else v for v in args))"""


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
        return self.switch.startswith(("dtype=", "layout="))

    def lines(self, side: str) -> list[str]:
        """They need `torch` and `model`."""
        device = re.split(r"\W", side)[0]
        if not self.is_by_layer:
            return python_lines(self.switch, device)
        if self.switch == "layout=contiguous":
            return [
                *_CONTIGUOUS.splitlines(),
                *_for_each([name for name, _ in self.modules], "contiguous(name)"),
            ]
        if (wide := self.switch.removeprefix("dtype=")) not in CHOICES["dtype"]:
            return []
        lines = _WIDEN.format(wide=wide, device=device).splitlines()
        for result in (None, *CHOICES["dtype"]):
            names = [name for name, dtype in self.modules if dtype == result]
            lines += _for_each(names, f"widen(name, torch.{result})" if result else "widen(name)")
        return lines


def _for_each(names: list[str], call: str) -> list[str]:
    if len(names) < 2:
        return [call.replace("name", ascii(name), 1) for name in names]
    words = ", ".join(
        ascii(name).replace(" ", r"\x20") for name in names
    )  # a line may break only between names
    rows = textwrap.wrap(
        f"for name in [{words}]:",
        66,
        subsequent_indent=" " * 8,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [*rows, f"    {call}"]


def python_lines(switch: str, device_type: str) -> list[str]:
    """The lines for `tf32=off`, or for several settings joined by `+`.

    They need `torch`. A setting that must precede Python's start is a comment. What is no valid setting
    gives no lines, so a stranger's result cannot put code of its own in front of the user.
    """
    try:
        side = SideSpec.parse(f"{device_type}+{switch}")
    except DivergenceError:
        return []
    return [line for name, value in side.settings for line in _lines(name, value, side.device_type)]


def _lines(name: str, value: str, device_type: str) -> list[str]:
    if name in _FLAGS:
        return [_FLAGS[name].format(value == "on")]
    if name in _VARIABLES:
        return [f"# Start Python with {_VARIABLES[name]}={value} in its environment."]
    if name == "tf32":
        return [] if value == "emulate" else _tf32(value == "on", device_type)
    if name == "sdpa":  # despite their address, these flags govern every device
        return [f"torch.backends.cuda.enable_{flag}_sdp({key == value})" for key, flag in _ATTENTION.items()]
    if name == "threads":
        return [f"torch.set_num_threads({value})"]
    return []


def _tf32(on: bool, device_type: str) -> list[str]:
    # Old-style flags first, then per-op ones. With only the old, a global "tf32" still applies; with only
    # the new, reading an old flag raises. Torch 2.11 does not pass a backend's value down to its ops.
    backend = "cudnn" if device_type == "cuda" else "mkldnn"
    precision = "tf32" if on else "ieee"
    return [
        f'torch.set_float32_matmul_precision("{"high" if on else "highest"}")',
        *([f"torch.backends.cudnn.allow_tf32 = {on}"] if backend == "cudnn" else []),
        *(f'torch.backends.{backend}.{op}.fp32_precision = "{precision}"' for op in ("conv", "rnn")),
    ]
