"""What the user asked for, as frozen values that can cross a process boundary."""

from __future__ import annotations

import re
from dataclasses import dataclass

from divergence.errors import DivergenceError
from divergence.terms import CallKey

Switches = tuple[tuple[str, str], ...]  # settings, as names and values
_SWITCH = ("on", "off")
KERAS_BACKENDS = ("tensorflow", "jax", "torch")  # in the order in which one is looked for
PYTENSOR_BACKENDS = ("python", "c", "numba")
CHOICES: dict[str, tuple[str, ...]] = {
    "tf32": ("on", "off", "emulate"),
    "cudnn": _SWITCH,
    "benchmark": _SWITCH,
    "deterministic": _SWITCH,
    "cudnn_deterministic": _SWITCH,
    "onednn": _SWITCH,
    "sdpa": ("math", "flash", "efficient", "cudnn"),
    "fastpath": _SWITCH,
    "dtype": ("float64", "float32", "float16", "bfloat16"),
    "autocast": ("float16", "bfloat16"),
    "layout": ("contiguous", "channels_last"),
    "cache": _SWITCH,
    "optimise": ("off", "basic", "extended", "all"),
    "int8": ("fast", "exact"),
    "isa": ("default", "avx2", "avx512"),
    "backend": (*KERAS_BACKENDS, *PYTENSOR_BACKENDS),
}
ONEDNN_ISA = {"default": "SSE41", "avx2": "AVX2", "avx512": "ALL"}
LIKE_ITS_MODEL = "as given"  # for `compile` in a `Variant`: in the way that the layer around it is compiled
_PATTERNS = {
    "compile": (r"\w{1,40}", "on, off, or the name of a torch.compile back end"),
    "attention": (r"\w{1,40}", "the name of a Hugging Face attention implementation, such as eager"),
    "batch": (r"[1-9]\d{0,5}", "a number of rows"),
    "provider": (r"\w{1,40}", "the name of an ONNX Runtime provider, such as cuda"),
    "threads": (r"[1-9]\d{0,3}", "a count from 1 to 9999"),
    "hashseed": (r"\d{1,9}", "a whole number"),
    "python": (r".+", "the path of a Python interpreter"),
}
SETTINGS = (*CHOICES, *_PATTERNS)
_NEEDS_PROCESS = ("isa", "hashseed", "python")
_DEVICE = r"[a-z][a-z0-9_]*(?::\d+)?"


@dataclass(frozen=True)
class SideSpec:
    """A device, as torch names it, with optional settings, written `cuda:1+tf32=off`."""

    device: str = "cpu"
    settings: Switches = ()

    @classmethod
    def parse(cls, text: str) -> SideSpec:
        # Only a `+` that starts `name=` separates settings, so a python= path may hold one.
        device, *pairs = re.split(r"\+(?=\w+=)", text.strip())
        if not re.fullmatch(_DEVICE, device):
            raise DivergenceError(
                f"{text!r} is not a side. Write a device, then any settings: cuda:0+tf32=off"
            )
        side = cls(device)
        for name, _, value in (pair.partition("=") for pair in pairs):
            _check_setting(name, value)
            if side.get(name):
                raise DivergenceError(f"{text!r} sets {name} twice. Keep one of them.")
            side = side.changed(name, value)
        return side

    def get(self, name: str) -> str | None:
        return dict(self.settings).get(name)

    def changed(self, name: str, value: str) -> SideSpec:
        return SideSpec(self.device, tuple({**dict(self.settings), name: value}.items()))

    def without(self, name: str) -> SideSpec:
        return SideSpec(self.device, tuple(setting for setting in self.settings if setting[0] != name))

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def needs_process(self) -> bool:
        """Whether a setting only takes effect in a new process. cuDNN's cached plans outlive `benchmark`."""
        tunes = self.device_type == "cuda" and self.get("benchmark") is not None
        return tunes or any(self.get(name) for name in _NEEDS_PROCESS)

    def __str__(self) -> str:
        return "+".join([self.device, *(f"{name}={value}" for name, value in self.settings)])


def _check_setting(name: str, value: str) -> None:
    if name in CHOICES:
        valid, wanted = value in CHOICES[name], "one of " + ", ".join(CHOICES[name])
    elif name in _PATTERNS:
        valid, wanted = bool(re.fullmatch(_PATTERNS[name][0], value)), _PATTERNS[name][1]
    else:
        raise DivergenceError(f"There is no setting {name!r}. Use: {', '.join(SETTINGS)}.")
    if not valid:
        raise DivergenceError(f"{name}={value} is not valid. Give {wanted}.")


def parse_pair(text: str) -> tuple[SideSpec, SideSpec]:
    """The two sides of `--devices A,B`."""
    parts = re.split(rf",(?=\s*{_DEVICE}\s*(?:[+,]|$))", text)
    if len(parts) != 2:
        raise DivergenceError(f"--devices takes two sides, as in cpu,cuda; got {text!r}.")
    return SideSpec.parse(parts[0]), SideSpec.parse(parts[1])


@dataclass(frozen=True)
class Source:
    """Where the model and its batch come from. Every process that runs the model loads it again."""

    model: str
    code: str | None = None
    arguments: tuple[str, ...] = ()  # NAME=VALUE for the constructor
    input: str | None = None
    shape: tuple[int, ...] | None = None
    text: tuple[str, ...] = ()
    image: tuple[str, ...] = ()
    trust: bool = False
    method: str | None = None  # what to call in place of forward
    audio: tuple[str, ...] = ()
    is_prompt: bool = False  # the batch is to be generated from
    other: Source | None = None  # the model that it is compared with, whose tokenizer may serve it too

    @property
    def gives_batch(self) -> bool:
        return bool(self.input or self.shape or self.text or self.image or self.audio)


@dataclass(frozen=True)
class Training:
    steps: int
    optimizer: str = "sgd"  # a torch.optim name, then options: adamw+weight_decay=0.1
    lr: float = 0.01
    loss: str = "auto"
    targets: str | None = None
    batches: str | None = None
    clip: float | None = None


@dataclass(frozen=True)
class Job:
    """How to run the model, the same for every side."""

    train: bool | None = False  # None leaves each module in the mode that it has
    backward: bool = True
    training: Training | None = None
    layers: tuple[str, ...] = ()
    depth: int | None = None
    share_draws: bool = True
    no_dropout: bool = False  # set for both sides when one is compiled
    generate: int | None = None  # how many new tokens

    def __post_init__(self) -> None:
        if self.generate is not None and (self.generate < 1 or self.train or self.training):
            raise DivergenceError(
                "--generate takes 1 or more tokens, in eval mode. Drop --train and --steps."
            )
        if self.training and not self.backward:
            raise DivergenceError("Training needs the backward pass. Drop --no-backward or --steps.")
        if self.steps < 1:
            raise DivergenceError("There must be at least one step. Give --steps 1 or more.")

    @property
    def steps(self) -> int:
        return self.training.steps if self.training else 1


@dataclass(frozen=True)
class Tolerance:
    """A fixed requirement that takes the place of the rounding limit."""

    rtol: float | None = None
    atol: float | None = None
    max_ulp: int | None = None
    exact: bool = False

    @classmethod
    def of(cls, rtol: float | None, atol: float | None, max_ulp: int | None, exact: bool) -> Tolerance | None:
        bounds = [bound for bound in (rtol, atol, max_ulp) if bound is not None]
        if not all(bound >= 0 for bound in bounds):
            raise DivergenceError("A tolerance cannot be negative or NaN. Give 0 or more.")
        if exact and bounds:
            raise DivergenceError("--exact allows no difference, so it takes no tolerance. Drop one of them.")
        return cls(rtol, atol, max_ulp, exact) if exact or bounds else None

    def __str__(self) -> str:
        given = {"--rtol": self.rtol, "--atol": self.atol, "--max-ulp": self.max_ulp}
        words = [f"{name} {value:g}" for name, value in given.items() if value is not None]
        return "--exact" if self.exact else " ".join(words)


@dataclass(frozen=True)
class Variant:
    """How to run one layer call again. By default, just as its side ran it."""

    switches: Switches = ()  # settings to change
    reference: bool = False  # in float64 on the CPU, with no fused kernels
    noise: str | None = None  # with the rounding noise of this dtype in every op
    amplitude: float = 1.0
    seed: int = 0
    bits: tuple[int, int | None] | None = None  # with its weights and its inputs rounded to so many bits
    mantissa: tuple[int, str] | None = None  # the bits that operands of products keep, and their rounding
    thorough: bool = False  # when ops are tested, also doubt those that agree with float64
    absorbed: frozenset[CallKey] = frozenset()  # children that count as the call's own code


@dataclass(frozen=True)
class Watchlist:
    """What to record of code that runs its models by itself. Without `steps`, a stated number of calls."""

    module: str | None = None  # a class name, or a submodule's name; by default every model
    first_step: int = 0
    steps: int | None = None
    full_step: int | None = None  # by default, the first call of each kind
    layers: tuple[str, ...] = ()
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.full_step is not None and self.full_step < self.first_step:
            raise DivergenceError(
                f"--full-step {self.full_step} is not recorded. Give {self.first_step} or later."
            )
