"""Every reason that a finding can have, with its cause, what it folds with, and the advice for it.

Each cause is also a reason: the one that a finding has when nothing more exact is known. The spellings are
part of the file format.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from divergence.terms import Cause

Reason = Literal[
    "inputs", "weights", "mode", "code", "random", "precision", "overflow", "kernel", "nondeterministic",
    "tie", "amplified", "tolerance",
    "tf32", "narrow_format", "cast", "quantised", "lost_updates", "inexact_algorithm", "own_kernel_precision",
    "autocast", "overlap", "changed_weights", "ignored_mask", "output_settings",
    "seed", "draws_in_eval", "sampling", "token_tie", "generation_options",
    "backend", "rows", "batch_statistics", "padding", "cache", "unsaved_weights", "weights_vary", "label_map",
    "script_code", "script_inputs", "script_weights", "script_step", "stale_gradients", "optimizer_state",
    "accumulation", "optimizer_options", "update_kernel", "update_overflow",
    "other_checkpoint", "other_function", "other_weights", "wrong_scales", "export", "lone_layer", "dump",
    "int8_overflow",
    "ranks_unreduced", "ranks_unreduced_gradient", "ranks_scaled", "ranks_scaled_gradient", "ranks_gradient",
    "ranks_narrow", "ranks_replicas", "ranks_replica_weights", "ranks_statistics", "ranks_loss",
    "ranks_clipping", "ranks_optimizer", "ranks_own_state", "ranks_statistic", "ranks_layout",
    "ranks_tensor_batch", "ranks_batch",
]  # fmt: skip


class Meaning(NamedTuple):
    cause: Cause
    advice: str
    # Findings that share a setting and a cause fold into one. `{}` stands for the finding's `format`.
    setting: str | None = None
    keras_advice: str | None = None  # where it differs
    export_advice: str | None = None  # the same for an ONNX file, whose code cannot be changed
    is_acceptable: bool = False  # people may well choose to live with it, so the advice says how


_WIDER = "Compute this layer in a wider dtype."
_SEED = (
    "Seed every generator that this layer draws from. One seed gives different numbers on different "
    "devices, so draw on the CPU and move the result."
)
_SCRIPT = "No layer is at fault. Compare the two scripts' own code at this point."
_SAME_OPTIMIZER = (
    "Give both sides the same optimizer, schedule and clipping. On resuming, load the states of all of them."
)
_PLAIN_OPTIMIZER = (
    "Try the optimizer's plain implementation (fused=False, foreach=False), or float32 weights."
)
_PLAIN_KERAS_OPTIMIZER = "Try the optimizer with jit_compile=False, or float32 weights."
_PAIR = "Compare the two layers' code, options and weights. If they are not meant as a pair, use --pair."
_EXPORT_FOR_INFERENCE = "Export the model again in eval mode. A file keeps the mode that it was exported in."
_REPLICAS = "Give all replicas the same seed, checkpoint and optimizer, or broadcast from one."

MEANINGS: dict[Reason, Meaning] = {
    "inputs": Meaning(
        "inputs",
        "Give both sides the same batch: check the preprocessing, the vocabulary and the order of the data. "
        "The model is not at fault.",
    ),
    "weights": Meaning(
        "weights",
        "Load the same checkpoint on both sides, with strict=True.",
        keras_advice="Load the same checkpoint on both sides, with skip_mismatch=False.",
        export_advice="Export the same checkpoint for both sides.",
    ),
    "mode": Meaning(
        "mode",
        "Call model.eval() on both sides for inference, or model.train() on both for training.",
        "mode",
        "Call the model with the same `training` on both sides.",
        _EXPORT_FOR_INFERENCE,
    ),
    "code": Meaning(
        "code",
        "Run the same code on both sides: pin the library versions, and pass this layer's arguments "
        "explicitly, since defaults change.",
    ),
    "random": Meaning("random", _SEED, export_advice=_EXPORT_FOR_INFERENCE),
    "precision": Meaning("precision", _WIDER, is_acceptable=True),
    "overflow": Meaning("overflow", "Keep this layer in float32 or bfloat16, or scale its values down."),
    "kernel": Meaning(
        "kernel",
        "Report it to the kernel's makers. Until it is fixed, run this layer on another device or version of "
        "its framework.",
    ),
    "nondeterministic": Meaning(
        "nondeterministic", "Replace the op with one that sums in a fixed order.", is_acceptable=True
    ),
    "tie": Meaning(
        "tie", "Break ties explicitly, as with a stable sort on rounded scores.", is_acceptable=True
    ),
    "amplified": Meaning(
        "amplified",
        "Compute this layer and those before it in a wider dtype, or rewrite it in a better-conditioned "
        "form.",
    ),
    "tolerance": Meaning(
        "tolerance", "Loosen the tolerance, or drop it to learn whether rounding explains the difference."
    ),
    # Less precision
    "tf32": Meaning("precision", _WIDER, "tf32", is_acceptable=True),
    "narrow_format": Meaning("precision", _WIDER, "{}", is_acceptable=True),
    "autocast": Meaning(
        "precision", "Remove the autocast that reaches this layer on that side.", "{}", is_acceptable=True
    ),
    "cast": Meaning(
        "precision",
        "Keep that state in float32: take a copy before you cast the model, and put it back afterwards.",
        "cast",
    ),
    "quantised": Meaning(
        "precision", "Keep the layers that matter in floating point.", "quantised:{}", is_acceptable=True
    ),
    "inexact_algorithm": Meaning(
        "precision", "Turn cuDNN off around this layer.", "algorithm", is_acceptable=True
    ),
    "own_kernel_precision": Meaning(
        "precision",
        'Have the kernel compute in full float32. In Triton, pass input_precision="ieee" to tl.dot. The '
        "flags of torch do not reach it.",
        "own-kernel",
    ),
    "lost_updates": Meaning(
        "precision",
        "Keep the weights in float32 and compute under autocast, or raise the learning rate.",
        "lost-updates",
        "Keep the weights in float32 with a mixed_ dtype policy, or raise the learning rate.",
    ),
    # Draws and tokens
    "seed": Meaning("random", _SEED, "seed", export_advice=_EXPORT_FOR_INFERENCE),
    "draws_in_eval": Meaning(
        "random",
        "Draw only in training, as in F.dropout(x, p, self.training), or seed before each call.",
        "eval",
        "Draw only if `training` is true, or seed before each call.",
        _EXPORT_FOR_INFERENCE,
    ),
    "sampling": Meaning(
        "random", "One seed gives other draws on other devices. Compare with do_sample=False.", "sampling"
    ),
    "token_tie": Meaning(
        "tie",
        "None is needed. The texts differ from there on; only a wider dtype makes that rarer.",
        "token",
        is_acceptable=True,
    ),
    "generation_options": Meaning(
        "code",
        "Give both sides the same generation_config.json, and the same arguments to generate.",
        "generation",
    ),
    # How a side runs the model
    "backend": Meaning(
        "code",
        "The back ends define this layer differently. Run the model on the one that it was trained on.",
        "backend",
    ),
    "rows": Meaning(
        "code",
        "Make this layer treat each row by itself. If it is a batch norm, call model.eval().",
        keras_advice="Make this layer treat each row by itself. If it is a batch norm, pass training=False.",
        export_advice="Export a layer that treats each row by itself, as a batch norm does in eval mode.",
    ),
    "batch_statistics": Meaning(
        "code",
        "Use one batch size on both sides, or keep the batch norms in eval mode. Accumulation cannot make up "
        "for their statistics.",
        "batch_statistics",
    ),
    "padding": Meaning(
        "code", "Give this layer the mask, or positions that count from each row's first token."
    ),
    "ignored_mask": Meaning(
        "code",
        "This layer is given a mask. Make every sum, mean and position in it leave the masked places out.",
    ),
    "overlap": Meaning(
        "kernel",
        "Copy the source first, as in x[1:] = x[:-1].clone(). With overlapping memory, each device may read "
        "and write in another order.",
    ),
    "changed_weights": Meaning(
        "weights", "Load the same checkpoint on both sides, and see what casts or changes it after loading."
    ),
    "cache": Meaning(
        "code", "Check how this layer uses the cache and the positions. Until then, pass use_cache=False."
    ),
    "unsaved_weights": Meaning(
        "weights",
        "No state_dict holds this tensor, so loading cannot restore it. Compute it in the same way on both "
        "sides after loading, or make it a persistent buffer and save again.",
    ),
    "weights_vary": Meaning(
        "weights", "Give this tensor its values as the model is built, or save it with the other weights."
    ),
    "label_map": Meaning(
        "code", "Give both sides the labels that the model was trained with, as in its config.json."
    ),
    "output_settings": Meaning(
        "code", "Give both sides the same value. It decides what is made of the outputs."
    ),
    # A script's own code, and optimizers
    "script_code": Meaning("code", _SCRIPT, "script"),
    "script_inputs": Meaning("inputs", _SCRIPT, "script"),
    "script_weights": Meaning("weights", _SCRIPT, "script"),
    "script_step": Meaning("code", _SAME_OPTIMIZER, "script"),
    "accumulation": Meaning(
        "code",
        "Weight each batch's loss by its share of the step's rows or tokens, and call zero_grad() only once "
        "for each step.",
        "script",
    ),
    "stale_gradients": Meaning("code", "Call optimizer.zero_grad() once for each step.", "script"),
    "optimizer_state": Meaning(
        "code", "Keep one optimizer for the whole training, or carry its state_dict over.", "script"
    ),
    "optimizer_options": Meaning("code", _SAME_OPTIMIZER),
    "update_kernel": Meaning("kernel", _PLAIN_OPTIMIZER, "optimizer", _PLAIN_KERAS_OPTIMIZER),
    "update_overflow": Meaning("overflow", _PLAIN_OPTIMIZER, "optimizer", _PLAIN_KERAS_OPTIMIZER),
    # Two models
    "other_checkpoint": Meaning(
        "weights", "If the checkpoints are meant to differ, the ranking shows where that matters."
    ),
    "other_function": Meaning("code", _PAIR),
    "other_weights": Meaning("weights", _PAIR),
    "wrong_scales": Meaning(
        "weights", "Quantise it again from the same weights, calibrated on data like this batch."
    ),
    "int8_overflow": Meaning(
        "kernel", "Quantising with reduce_range=True, or with uint8 weights, avoids it on every processor."
    ),
    "export": Meaning(
        "code", "Write this layer with ops that the exporter knows, or try the other exporter, and report it."
    ),
    "lone_layer": Meaning("code", "Add this layer to the model that lacks it, or take it out of the other."),
    "dump": Meaning(
        "code",
        "Compare this layer's formula, options and weights with the other runtime's. If that runtime "
        "computes in 16 bits, as under autocast, add --device cpu+autocast=bfloat16.",
    ),
    # Ranks
    "ranks_unreduced": Meaning(
        "code",
        "Reduce it over these ranks before it is used: with output_layouts=Replicate() in a row-wise layer, "
        "or with an all-reduce, which the backward pass of a column-wise layer needs too.",
        "ranks:unreduced",
    ),
    "ranks_unreduced_gradient": Meaning(
        "code",
        "Reduce these gradients before the optimizer steps. Call the wrapper and not its .module, leave "
        "no_sync() before the last backward pass, and look for weights that it ignores.",
        "ranks:unreduced-gradient",
    ),
    "ranks_scaled": Meaning(
        "code", "Reduce it exactly once, and as a sum if the ranks hold terms of it.", "ranks:scaled"
    ),
    "ranks_scaled_gradient": Meaning(
        "code",
        "Reduce these gradients exactly once. DDP and FSDP average them, which suits a loss that is a mean "
        "over each rank's rows.",
        "ranks:scaled-gradient",
    ),
    "ranks_gradient": Meaning(
        "code",
        "Look at what touches these gradients on their way to the optimizer: a communication hook, "
        "accumulation, zero_grad, or clipping by hand.",
        "ranks:gradient",
    ),
    "ranks_narrow": Meaning(
        "precision",
        "Reduce in float32, with reduce_dtype or without the compression hook.",
        "ranks:narrow",
        is_acceptable=True,
    ),
    "ranks_replicas": Meaning("code", _REPLICAS, "ranks:replicas"),
    "ranks_replica_weights": Meaning("weights", _REPLICAS, "ranks:replicas"),
    "ranks_statistics": Meaning(
        "code",
        "Use torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), or a norm without batch statistics.",
        "ranks:statistics",
    ),
    "ranks_loss": Meaning(
        "code",
        "Divide each rank's summed loss by all ranks' count, and multiply it by their number.",
        "ranks:loss",
    ),
    "ranks_clipping": Meaning(
        "code",
        "Clip after the reduction, and give clip_grad_norm_ the DTensors, not their shards.",
        "ranks:clipping",
    ),
    "ranks_optimizer": Meaning(
        "code",
        "Give the optimizer whole tensors or DTensors where it takes a norm or a product.",
        "ranks:optimizer",
    ),
    "ranks_own_state": Meaning("code", "All-reduce what this state is updated with.", "ranks:own-state"),
    "ranks_statistic": Meaning(
        "code", "Reduce that statistic over the ranks before the loss uses it.", "ranks:statistic"
    ),
    "ranks_layout": Meaning(
        "code",
        "Check what this layer's code assumes of its tensors' shapes and order, as in a view into heads, a "
        "chunk of fused weights or a mean over the rows.",
        "ranks:layout",
    ),
    "ranks_tensor_batch": Meaning(
        "inputs",
        "Give ranks that share the model the same rows: sample by the data-parallel rank.",
        "ranks:tensor-batch",
    ),
    "ranks_batch": Meaning(
        "inputs",
        "Give the ranks their shares of the same whole batch. The model is not at fault.",
        "ranks:batch",
    ),
}

OF_A_SCRIPT = frozenset(reason for reason, meaning in MEANINGS.items() if meaning.setting == "script")
OF_RANKS = frozenset(reason for reason in MEANINGS if reason.startswith("ranks_"))
DEPENDS_ON: dict[Reason, str] = {
    "rows": "rows",
    "batch_statistics": "rows",
    "padding": "padding",
    "ignored_mask": "padding",
    "cache": "cache",
}
