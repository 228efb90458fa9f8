"""A setting in torch's words. The lines need `torch` and `model`."""

from __future__ import annotations

from collections.abc import Mapping

_FLAGS = {
    "cudnn": "torch.backends.cudnn.enabled = {}",
    "benchmark": "torch.backends.cudnn.benchmark = {}",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic = {}",
    "onednn": "torch.backends.mkldnn.enabled = {}",
    "deterministic": "torch.use_deterministic_algorithms({})",
    "fastpath": "torch.backends.mha.set_fastpath_enabled({})",
}
_ATTENTION = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
WIDEN = """\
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
QUANTISE = {
    "dynamic": """\
layers = {n: ways[type(m)] for n, m in model.named_modules()
          if type(m) in ways and n not in keep}
model = ao.quantize_dynamic(model, layers)""",
    "static": """\
for name in keep:  # before prepare(); each needs a DeQuantStub and a QuantStub
    model.get_submodule(name).qconfig = None""",
    "torchao": """\
def filter_fn(layer, name):  # pass it to quantize_()
    return isinstance(layer, torch.nn.Linear) and name not in keep""",
}
_DYNAMIC = ("Linear", "LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell", "Embedding", "EmbeddingBag")
UNCOMPILED = """\
def keep_uncompiled(name):
    layer = model.get_submodule(name)
    layer.forward = torch.compiler.disable(layer.forward)"""
CONTIGUOUS = """\
def contiguous(name):
    layer = model.get_submodule(name)
    layer.to(memory_format=torch.contiguous_format)
    layer.register_forward_pre_hook(lambda _, args: tuple(
        v.contiguous() if torch.is_tensor(v) else v for v in args))"""


def quantising(scheme: str, formats: Mapping[str, str]) -> list[str]:
    """A result may be a stranger's, so only classes that are known here get into the lines."""
    if scheme != "dynamic":
        return QUANTISE[scheme].splitlines()
    lines = ["import torch.ao.quantization as ao", "ways = {}"]
    for kind in [kind for kind in _DYNAMIC if kind in formats] or ["Linear"]:
        way = "float16_dynamic" if formats.get(kind) == "float16" else "default_dynamic"
        way = "float_qparams_weight_only" if "Embedding" in kind else way
        lines.append(f"ways[torch.nn.{kind}] = ao.{way}_qconfig")
    return [*lines, *QUANTISE[scheme].splitlines()]


def of_setting(name: str, value: str, device_type: str) -> list[str]:
    if name in _FLAGS:
        return [_FLAGS[name].format(value == "on")]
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
