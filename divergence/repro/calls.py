"""The lines that run a case's op, on its device and as the float64 reference.

Float64 lacks or shares the fused kernels, so those run through their public function, once as the side
ran it and once spelled out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from divergence.errors import DivergenceError
from divergence.repro.case import Case, Code, literal
from divergence.trace.schema import is_fused

_FACTORS = ("input", "weight", "grad_output", "mat1", "mat2", "batch1", "batch2")  # what tensor cores round
_BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
_ATTENTION = {
    "in_proj_weight": "qkv_weight", "in_proj_bias": "qkv_bias",
    "out_proj.weight": "proj_weight", "out_proj.bias": "proj_bias",
}  # fmt: skip
_ENCODER = {
    **{f"self_attn.{public}": name for public, name in _ATTENTION.items()},
    **{
        f"{layer}{n}.{kind}": f"{prefix}_{kind}_{n}"
        for layer, prefix in (("norm", "norm"), ("linear", "ffn"))
        for n in (1, 2)
        for kind in ("weight", "bias")
    },
}


@dataclass(frozen=True)
class ScriptCall:
    """The body of a function of the operands. It may read `reference`, which is true for float64."""

    lines: list[str]
    imports: tuple[str, ...] = ()


def _refusal(case: Case, why: str) -> DivergenceError:
    return DivergenceError(
        f"{case.name} {why}, so no script can judge it soundly. "
        "Attach the report instead: divergence report RESULT.h5 --markdown ticket.md"
    )


def call_of(case: Case) -> ScriptCall:
    public = next((write for start, write in _PUBLIC.items() if case.name.startswith(start)), None)
    if public is None:
        if is_fused(case.name) or (case.op.error is None and not case.op.varies):
            raise _refusal(case, "has no float64 counterpart that takes the same arguments")
        return _aten(case)
    if case.arguments.get("dropout_p") or (case.arguments.get("dropout") and case.arguments.get("train")):
        raise _refusal(case, "draws its own dropout mask")
    if "backward" in case.name and public is not _attention:
        raise _refusal(case, "reads a workspace that only its own forward kernel can make")
    try:
        return public(case, lambda name: literal(case.arguments.get(name)))
    except (KeyError, IndexError, TypeError):
        raise _refusal(case, "was stored with arguments that this release does not know") from None


def _aten(case: Case) -> ScriptCall:
    def argument(name: str) -> str:
        value = case.arguments[name]
        text, wide = literal(value), literal(value, wide=True)
        return text if text == wide else f"{wide} if reference else {text}"

    def is_tensor(name: str) -> bool:
        return isinstance(value := case.arguments[name], Code) and value.is_tensor

    leading = [*itertools.takewhile(lambda name: is_tensor(name) and name != "out", case.arguments)]
    words = [argument(name) if name in leading else f"{name}={argument(name)}" for name in case.arguments]
    overload = "" if case.overload == "default" else f".{case.overload}"
    call = f"torch.ops.aten.{case.name}{overload}({', '.join(words)})"
    lines = []
    if case.emulated:
        names = [o.name for o in case.operands if o.name in _FACTORS or case.name in ("mm", "bmm")]
        lines = ["if not reference:  # EMULATION: keep 10 of the 23 mantissa bits, as TF32 does"]
        lines += [
            f"    {n} = (({n}.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)" for n in names
        ]
    if case.name.endswith("_"):
        return ScriptCall(
            [*lines, f"{call}  # in place", f"return {literal(next(iter(case.arguments.values())))}"]
        )
    return ScriptCall([*lines, f"return {call}"])


_Text = Callable[[str], str]


def _attention(case: Case, text: _Text) -> ScriptCall:
    backend = _BACKENDS[case.name.split("_")[4]]
    mask = text("attn_mask" if "attn_mask" in case.arguments else "attn_bias")
    causal = bool(case.arguments.get("is_causal"))
    lines = [
        f"with sdpa_kernel(SDPBackend.MATH if reference else SDPBackend.{backend}):",
        "    out = torch.nn.functional.scaled_dot_product_attention(",
        f"        query, key, value, {mask}, is_causal={causal}, scale={text('scale')},",
        "        enable_gqa=query.size(1) != key.size(1),",
        "    )",
    ]
    if "backward" in case.name:
        lines.insert(0, "query, key, value = (t.requires_grad_() for t in (query, key, value))")
        lines.append(f"return torch.autograd.grad(out, (query, key, value), {case.operands[0].name})")
    else:
        lines.append("return out")
    return ScriptCall(lines, ("from torch.nn.attention import SDPBackend, sdpa_kernel",))


def _fast_path(
    case: Case, layer: str, weights: dict[str, str], inputs: str, masks: tuple[str, str]
) -> ScriptCall:
    mask = ""
    if case.arguments.get("mask") is not None:
        kind = case.arguments["mask_type"]
        value = "mask.flatten(0, 1)" if kind == 2 else "mask"
        mask = f'"{masks[kind == 1]}": {value}'
    pairs = [f'"{public}": {literal(case.arguments[name])},' for public, name in weights.items()]
    return ScriptCall([
        f"layer = torch.nn.{layer}.eval()",
        "weights = {",
        *("    " + " ".join(pairs[i : i + 2]) for i in range(0, len(pairs), 2)),
        "}",
        "torch.backends.mha.set_fastpath_enabled(not reference)",
        "with torch.no_grad():",
        f"    return torch.func.functional_call(layer, weights, {inputs}, {{{mask}}})",
    ])  # fmt: skip


def _encoder_layer(case: Case, text: _Text) -> ScriptCall:
    activation = "gelu" if case.arguments["use_gelu"] else "relu"
    layer = (
        f"TransformerEncoderLayer({text('embed_dim')}, {text('num_heads')}, len(ffn_bias_1), 0.0, "
        f'"{activation}", {text("eps")}, batch_first=True, norm_first={text("norm_first")})'
    )
    return _fast_path(case, layer, _ENCODER, "src", ("src_mask", "src_key_padding_mask"))


def _multi_head(case: Case, text: _Text) -> ScriptCall:
    layer = f"MultiheadAttention({text('embed_dim')}, {text('num_head')}, batch_first=True)"
    return _fast_path(case, layer, _ATTENTION, "(query, query, query)", ("attn_mask", "key_padding_mask"))


def _onednn_lstm(case: Case, text: _Text) -> ScriptCall:
    biased = bool(case.arguments["has_biases"])
    weights = ", ".join(f"weight{i}" for i in range(4 if biased else 2))
    train = text("train")
    steps = "input.flip(0)" if case.arguments["reverse"] else "input"
    return ScriptCall([
        "state = [t.reshape(1, input.size(1), -1) for t in (hx_, cx_)]",
        f"with torch.set_grad_enabled({train}):",
        f"    return torch.lstm({steps}, state, [{weights}], {biased}, 1, 0.0, {train}, False, False)",
    ])  # fmt: skip


def _cudnn_rnn(case: Case, text: _Text) -> ScriptCall:
    function = ("rnn_relu", "rnn_tanh", "lstm", "gru")[case.arguments["mode"]]
    state = "(hx, cx)" if function == "lstm" else "hx"
    biased = case.arguments["weight_stride0"] >= 4
    middle = f"{state}, {text('weight')}, {biased}, {text('num_layers')}, 0.0, {text('train')}"
    middle += f", {text('bidirectional')}"
    if case.arguments["batch_sizes"]:
        return ScriptCall([f"return torch.{function}(input, torch.tensor({text('batch_sizes')}), {middle})"])
    return ScriptCall([f"return torch.{function}(input, {middle}, {text('batch_first')})"])


def _cudnn_batch_norm(case: Case, text: _Text) -> ScriptCall:
    names = "input weight bias running_mean running_var training exponential_average_factor epsilon"
    return ScriptCall([f"return torch.batch_norm({', '.join(map(text, names.split()))}, True)"])


_PUBLIC: dict[str, Callable[[Case, _Text], ScriptCall]] = {
    **{f"_scaled_dot_product_{kernel}_attention": _attention for kernel in _BACKENDS},
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_native_multi_head_attention": _multi_head,
    "mkldnn_rnn_layer": _onednn_lstm,
    "_cudnn_rnn": _cudnn_rnn,
    "cudnn_batch_norm": _cudnn_batch_norm,
}
