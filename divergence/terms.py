"""The closed vocabularies, and the keys that name a place. Their spellings are part of the file format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

Phase = Literal["setup", "forward", "backward", "optimizer"]
Role = Literal[
    "state", "batch", "target", "input", "output", "draw", "index", "picked", "upstream", "grad",
    "input_grad", "output_grad", "param_grad", "whole_grad", "update",
    "plain_output", "plain_grad", "inference_output",
]  # fmt: skip
Cause = Literal[
    "inputs", "weights", "mode", "code", "random", "precision", "overflow", "kernel", "nondeterministic",
    "tie", "amplified", "tolerance",
]  # fmt: skip
Verdict = Literal["identical", "rounding", "diverged", "inconclusive", "recorded"]
RowStatus = Literal["identical", "rounding", "inherited", "diverged", "unchecked"]

PHASES: tuple[Phase, ...] = get_args(Phase)
CAUSES: tuple[Cause, ...] = get_args(Cause)
LAYER_PHASES: tuple[Phase, ...] = ("forward", "backward")  # those in which a layer's own code runs

# docs/reference/format.md explains each role.
PHASE_OF: dict[Role, Phase] = {
    "state": "setup", "batch": "setup", "target": "setup",
    "input": "forward", "output": "forward", "draw": "forward", "index": "forward", "picked": "forward",
    "upstream": "backward", "grad": "backward", "input_grad": "backward", "output_grad": "backward",
    "param_grad": "backward", "whole_grad": "backward",
    "update": "optimizer",
    "plain_output": "forward", "plain_grad": "backward", "inference_output": "forward",
}  # fmt: skip
OWN_WORK: tuple[Role, ...] = ("input", "output", "index", "picked", "grad")  # made by one call's own code
TOTALS: tuple[Role, ...] = ("input_grad", "output_grad", "param_grad")  # autograd's sums of `grad` entries

# An output whose path starts like this is something that the call did, not part of what it returned.
EFFECT = "@"
CHANGED_ARGUMENT, ADDED_ARGUMENT = "@changed.", "@added."
WRITTEN_BUFFER, WRITTEN_STATE = "@buffer.", "@state."
MASK_OF = "@mask."  # the mask that Keras carries along with a tensor
ADDED_LOSS = "added loss "  # with a number, the path of an output that a Keras layer gave to `add_loss`
# In the arguments of a Keras call, how many of those its own code added. Older traces lack both.
ADDED_LOSS_COUNT = "the number of added losses"
_CARRIED = frozenset(
    {
        "cache",
        "kv_cache",
        "cache_params",
        "past",
        "past_key_value",
        "past_key_values",
        "mems",
        "encoder_outputs",
    }
)
# In the recording of one part of a model, a layer whose name starts like this is named from the whole model.
OUTSIDE = "/"
# Starts the path of the targets of a loss that came after a script's last recorded call.
LATER_LOSS = "@later."
SCRIPT_END = "the end of the script"  # what a trace lacks if its process died, or if a rank's script failed


class CallKey(NamedTuple):
    layer: str
    call: int


class Slot(NamedTuple):
    """A tensor's place in a pass. Two sides are compared slot by slot."""

    layer: str
    call: int
    role: Role
    path: str

    @property
    def call_key(self) -> CallKey:
        return CallKey(self.layer, self.call)

    @property
    def is_effect(self) -> bool:
        return self.path.startswith(EFFECT)

    @property
    def is_written_state(self) -> bool:
        return self.path.startswith((WRITTEN_BUFFER, WRITTEN_STATE))

    @property
    def is_carried(self) -> bool:
        """Whether an argument is the model's own earlier work, such as its cache, and not the user's data."""
        return not _CARRIED.isdisjoint(self.path.split("."))

    def with_role(self, role: Role) -> Slot:
        return Slot(self.layer, self.call, role, self.path)


def rank_list(ranks: Iterable[int]) -> str:
    """Ranks in words: "rank 1", "ranks 0 and 1", "ranks 0 to 511"."""
    ordered = sorted(set(ranks))
    if len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"ranks {ordered[0]} to {ordered[-1]}"
    words = [str(rank) for rank in ordered]
    *first, last = words if len(words) <= 6 else [*words[:5], f"{len(words) - 5} more"]
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"


def picking_op(slot: Slot) -> str:
    """The path of an `index` or `picked` slot is its op and that op's number within the call."""
    return slot.path.partition(" ")[0]


# In `SideInfo.configuration`: how the name of a model's settings starts, and that of an argument of a call.
OF_A_MODEL, OF_A_CALL = "configuration of ", "the argument "
LABEL_MAP, LABEL_IDS, SOUND_LENGTH = "id2label", "label2id", "the length of the sound"
SEEN_IN_USE = "its calls were seen"  # a key of a tokenizer, processor or scheduler
