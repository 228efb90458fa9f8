"""What the names of recorded ops, classes and options imply. The diagnosis asks here, and reads no name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from divergence.terms import Slot, picking_op
from divergence.trace.schema import (
    COMPILED,
    DUMP,
    NESTED,
    OWN_KERNEL,
    READS_NUMBER,
    UNLISTED,
    Call,
    SideInfo,
    is_fused,
    is_jump,
    is_kink,
)

# The back ends that stop a compilation early, each with the last stage that it runs.
COMPILER_STAGES = (("eager", "Dynamo"), ("aot_eager", "AOTAutograd"))
ALGORITHM_SWITCHES = ("cudnn=off",)  # those that take a convolution off its library's faster algorithms
EXPORT_KERNEL, EXPORT_REFERENCE = "ONNX Runtime's kernel", "ONNX's reference implementation"
READABLE_LAYOUTS = "DDP, fully_shard and DTensors can be read, and any layout can be compared with itself"
UNREADABLE_LAYOUTS = "the first FSDP, DeepSpeed or Megatron"

_BIAS_AXIS = {"Linear": -1} | {
    f"Conv{kind}{rank}d": -1 - rank for kind in ("", "Transpose") for rank in (1, 2, 3)
}

_AROUND_THE_MODEL = frozenset(
    {
        "hardware",
        "processor",
        "system",
        "python",
        "numpy",
        "divergence",
        "torch",
        "capability",
        "cuda",
        "cudnn",
    }
)

# Of a call's ops


def is_one_piece(call: Call) -> bool:
    """Whether it is compiled, scripted or quantised, so that nothing inside it was seen."""
    return COMPILED in call.ops


def hides_its_children(call: Call) -> bool:
    return is_one_piece(call) or any(is_fused(op) and "scaled_dot_product" not in op for op in call.ops)


def can_jump(*calls: Call) -> bool:
    """Whether a result can jump when an input moves by one bit, as behind a threshold."""
    return any(is_jump(op) for call in calls for op in call.ops)


def has_a_kink(*calls: Call) -> bool:
    """Whether a result or its gradient can, as behind a ReLU."""
    return any(is_kink(op) for call in calls for op in call.ops)


def has_an_inner_kink(calls: Iterable[Call]) -> bool:
    """Whether a kink follows other arithmetic, so that the calls' own rounding can decide the way."""
    names = {op.rstrip("_") for call in calls for op in call.ops}
    return COMPILED in names or (len(names) > 1 and any(map(is_kink, names)))


def has_its_own_kernel(call: Call) -> bool:
    return OWN_KERNEL in call.ops


def uses_tf32(call: Call, side: SideInfo) -> bool:
    """Whether the side has TF32 on for any of the call's ops. By default, CUDA has it for cuDNN's only."""
    library = "cudnn" if side.spec.startswith("cuda") else "mkldnn"
    matmul = "cuda.matmul" if library == "cudnn" else "mkldnn.matmul"
    if (
        not side.has_tf32
        or is_one_piece(call)
        or UNLISTED in call.ops
        or f"{matmul}.fp32_precision" not in side.settings
    ):
        return side.has_tf32

    def is_on(flag: str) -> bool:
        return side.settings["tf32"] == "emulate" or side.settings[f"{flag}.fp32_precision"] in (
            "tf32",
            "bf16",
        )

    ops = " ".join(call.ops)
    if any(word in ops and is_on(f"{library}.{word}") for word in ("conv", "rnn")):
        return True
    return is_on(matmul) and bool(re.search("mm|conv|rnn|attention|transformer|linear|linalg|cdist", ops))


def noise_dtype(side: SideInfo, calls: Iterable[Call]) -> str | None:
    """The arithmetic whose rounding these calls show on that side."""
    return side.noise_dtype if any(uses_tf32(call, side) for call in calls) else side.dtype


def pools_by_maximum(call: Call) -> bool:
    return any("max_pool" in op for op in call.ops)


def skips_padding(call: Call) -> bool:
    """Whether it took a fast path that leaves zeros at the padded positions."""
    return NESTED in call.ops


def takes_outside_numbers(call: Call) -> bool:
    """Whether it makes tensors of numbers that no op has made."""
    return "lift_fresh" in call.ops


def reads_numbers(call: Call) -> bool:
    """Whether it turns a tensor into a Python number."""
    return READS_NUMBER in call.ops


def has_unseen_dropout(call: Call) -> bool:
    return "_cudnn_rnn" in call.ops and call.training and call.arguments.get("dropout", "0.0") != "0.0"


def picks_signs(slot: Slot) -> bool:
    """Whether an `index` slot holds the signs of a decomposition's vectors."""
    return "linalg" in picking_op(slot)


# Of a call's class and arguments


def bias_axis(call: Call) -> int | None:
    """The channels' axis, if the layer's bias gradient is a plain sum. A hook or a padding mode adds ops."""
    is_plain = call.builtin and call.ops in (["addmm"], ["convolution"])
    return _BIAS_AXIS.get(call.type) if is_plain else None


def arguments_make_mode_matter(call: Call) -> bool:
    """Whether a built-in layer has statistics, or dropout that shows as no draw."""
    arguments = call.arguments if call.builtin else {}
    has_dropout = arguments.get("dropout", "0") not in ("0", "0.0") and arguments.get("num_layers") != "1"
    return has_dropout or arguments.get("track_running_stats") == "True"


def uses_batch_statistics(call: Call) -> bool:
    return call.training and call.type.startswith("BatchNorm")


def is_the_same_across_ranks(call: Call, plain: Call) -> bool:
    """Whether a layer does over all ranks what the `plain` one does in one process."""
    return call.type == "SyncBatchNorm" and plain.type.startswith("BatchNorm")


def takes_positions_first(call: Call) -> bool:
    return call.arguments.get("batch_first") == "False"


# Of weights, optimizers and sides


def holds_many_weights(name: str) -> bool:
    return name.endswith("_flat_param")


def adapts_its_steps(optimizer: Mapping[str, str]) -> bool:
    """Whether an optimizer is of Adam's kind, whose step is not in proportion to the gradient."""
    return optimizer.get("type", "SGD") != "SGD"


def model_libraries(side: SideInfo) -> dict[str, str]:
    """The versions of the packages that define a torch model's layers, but for torch itself."""
    if side.backend:
        return {}
    return {
        name: version
        for name, version in side.environment.items()
        if name not in _AROUND_THE_MODEL and not name.isupper()
    }


def is_export(side: SideInfo) -> bool:
    return side.backend == "onnxruntime"


def is_dump(side: SideInfo) -> bool:
    return side.spec == DUMP


def is_quantised_export(call: Call) -> bool:
    return call.quantisation is not None and call.quantisation.scheme.endswith("onnx")


def compiler_backend(side: SideInfo) -> tuple[str, str]:
    """That of a compiled side, and its last stage in words."""
    name = side.settings.get("compile", "inductor")
    return name, "Inductor" if name == "inductor" else f"the back end {name}"


# Of a model's inputs


def is_assumed_input(path: str, size: int, norm: float) -> bool:
    """Whether it holds what a model assumes without it. Only some versions' tokenizers return such."""
    if path == "token_type_ids":
        return norm == 0
    return path.endswith("attention_mask") and round(norm**2) == size


def is_bookkeeping(path: str) -> bool:
    """Whether a library's own loop may pass it, in one version and not in the next."""
    return path in ("cache_position", "position_ids")
