"""Kernels that torch's Python picked for a device, and the general functions that they stand for.

Float64 has few of those kernels, or would share their faults, and an experiment must be able to turn one off.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from divergence.errors import ReplayError
from divergence.sides.torch import internals
from divergence.sides.torch.ops import facts
from divergence.sides.torch.recorded.events import RecordedOp

Arguments = dict[str, Any]
_ENCODER_LAYER = "_transformer_encoder_layer_fwd"
_KEY_PADDING = 1  # a `mask_type`


def _attention(given: Arguments) -> tuple[torch.Tensor]:
    if given["dropout_p"]:
        raise ReplayError("its dropout is hidden inside an attention kernel")
    query, key = given["query"], given["key"]
    result = F.scaled_dot_product_attention(
        query,
        key,
        given["value"],
        given.get("attn_mask", given.get("attn_bias")),
        is_causal=given["is_causal"],
        scale=given["scale"],
        enable_gqa=query.dim() > 2 and query.shape[-3] != key.shape[-3],
    )
    return (result,)


def _batch_norm(given: Arguments) -> tuple[torch.Tensor]:
    same = {
        name: given[name] for name in ("input", "running_mean", "running_var", "weight", "bias", "training")
    }
    return (F.batch_norm(**same, momentum=given["exponential_average_factor"], eps=given["epsilon"]),)


def _multi_head_attention(given: Arguments) -> tuple[torch.Tensor, torch.Tensor | None]:
    if given["query"].is_nested:
        raise ReplayError("its fast path skips padded positions")
    batch, length, _ = given["query"].shape
    heads, mask = given["num_head"], given["mask"]
    is_padding = given["mask_type"] == _KEY_PADDING
    if mask is not None and not is_padding:
        mask = mask.expand(batch, heads, length, length).flatten(0, 1)
    result, weights = F.multi_head_attention_forward(
        query=given["query"].transpose(0, 1),
        key=given["key"].transpose(0, 1),
        value=given["value"].transpose(0, 1),
        embed_dim_to_check=given["embed_dim"],
        num_heads=heads,
        in_proj_weight=given["qkv_weight"],
        in_proj_bias=given["qkv_bias"],
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=given["proj_weight"],
        out_proj_bias=given["proj_bias"],
        training=False,
        key_padding_mask=mask if is_padding else None,
        need_weights=given["need_weights"],
        attn_mask=None if is_padding else mask,
        average_attn_weights=given["average_attn_weights"],
    )
    return result.transpose(0, 1), weights


def _encoder_layer(given: Arguments) -> torch.Tensor:
    def norm(x: torch.Tensor, n: int) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], given[f"norm_weight_{n}"], given[f"norm_bias_{n}"], given["eps"])

    def attend(x: torch.Tensor) -> torch.Tensor:
        options = {"num_head": given["num_heads"], "need_weights": False, "average_attn_weights": True}
        return _multi_head_attention({**given, **options, "query": x, "key": x, "value": x})[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        x = F.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        x = F.gelu(x, approximate=given["approximate"]) if given["use_gelu"] else F.relu(x)
        return F.linear(x, given["ffn_weight_2"], given["ffn_bias_2"])

    x = given["src"]
    if given["norm_first"]:
        x = x + attend(norm(x, 1))
        return x + feed_forward(norm(x, 2))
    x = norm(x + attend(x), 1)
    return norm(x + feed_forward(x), 2)


_ATTENTION_KERNELS = (
    "flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention",
    "fused_attention_overrideable", "attention_math_for_mps",
)  # fmt: skip
# By op: its general form, and the settings that have a say in whether torch picks the op.
_GENERAL: dict[str, tuple[Callable[[Arguments], Any], set[str]]] = {
    **{f"_scaled_dot_product_{name}": (_attention, {"sdpa", "dtype"}) for name in _ATTENTION_KERNELS},
    "cudnn_batch_norm": (_batch_norm, {"cudnn"}),
    "miopen_batch_norm": (_batch_norm, {"cudnn"}),
    "_native_multi_head_attention": (_multi_head_attention, {"fastpath"}),
    _ENCODER_LAYER: (_encoder_layer, {"fastpath"}),
}


def note_activation(step: RecordedOp, layer: nn.Module) -> None:
    """The fused encoder layer is not told which GELU its module has, so the step must keep that."""
    if facts(step.function).name == _ENCODER_LAYER:
        activation = vars(layer).get(internals.CHILDREN, {}).get("activation")
        step.options = {"approximate": activation.approximate if type(activation) is nn.GELU else "none"}


def general_form(step: RecordedOp, switches: Collection[str] | None) -> Callable[..., Any] | None:
    """What to call in place of the step's op once these settings are changed. None stands for all of them."""
    if not isinstance(step.function, internals.OpOverload) or facts(step.function).name not in _GENERAL:
        return None
    op = facts(step.function)
    general, settings = _GENERAL[op.name]
    if switches is not None and settings.isdisjoint(switches):
        return None
    return lambda *args, **kwargs: general({**op.bind(args, kwargs), **(step.options or {})})
