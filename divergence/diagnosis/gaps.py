"""Every reason why something was not compared. verdict.py says which of them leave agreement possible."""

from __future__ import annotations

from enum import Enum, unique


@unique
class Gap(Enum):
    """The value is the text for the report. Its `{names}` are filled in where the gap is entered."""

    NOT_COMPARED = "nothing compared it"

    # Layer calls
    ONE_SIDED_CALL = "only one side made these calls"
    OTHER_PATH = "the sides take different paths through it"
    OTHER_SHAPES = "it was given tensors of other shapes, and could not be run again on the same"
    COMPILED_DRAWS = "compiled code draws its own random numbers; compare it with no draws"
    UNSHARED_DRAWS = (
        "it draws random numbers that the other model cannot be given; compare them with no draws"
    )
    NOT_REPLAYED = "it differs by {error:.1e}, and could not be run again to size that ({why})"
    CHAOTIC_FORWARD = "rounding changes its forward pass wholly, so any gradient is possible"
    AFTER_NAN = "it ran on inf or NaN"
    ONLY_A_CHECKSUM = "a trace holds only its checksum"
    INDEX_FLIPPED = "an index flipped in it, so it was judged only by the results"
    OPERANDS_DIFFER = "what it was given differs in shape, inf or NaN"
    JUMP = "its error jumps for no known reason"
    SLIGHT_JUMP = "its error jumps slightly, for no known reason"
    ONE_PIECE = "it differs, and only its layers could say why; record it uncompiled"
    ONE_PIECE_SLIGHTLY = "it differs slightly, and only its layers could say why; record it uncompiled"
    FUSED = "one side fuses or compiles these; they were compared as part of their parent"
    NO_COUNTERPART = "they have no counterpart; they were compared as part of what follows them"
    NOT_BY_ROW = "they are not by row and position; they were compared by their effect"
    NOT_SELECTED = "it was left out"
    BELOW_DEPTH = "they were compared as part of their parents"
    NO_LAYER = "no selected layer call could be compared"

    # Small faults that a method cannot see
    LIGHT_STEP = "only steps that are saved whole get a float64 check"
    SHARDED = "no rank can rerun them in float64 by itself"
    NO_FLOAT64_CHECK = "a trace has no float64 check for them"
    ONLY_THE_CONTROL = "with no float64 rerun, they were held to simulated rounding, which may be looser"
    NOT_COMPILED_ALONE = "its parts cannot be compiled alone"
    SEARCH_ENDED = "the search ends at {count} differences"
    PADDING = "what a model leaves there is undefined"

    # Results
    BEYOND_CONTROL = "no layer is at fault, yet they are further apart than simulated rounding takes them"
    NO_CONTROL = (
        "they are further apart than what came before them explains, and rounding could not be simulated"
    )
    MULTIPLE = "one side's is the other's with another sign or size, which rounding does not do"
    MAGNIFIED = "rounding can part them as far, but no layer that was seen in full accounts for it"
    OTHER_WHOLE_NUMBERS = "they are whole numbers or shapes, and they differ"
    INFERENCE = "with gradients on they agree; --no-backward compares the layers as inference runs them"
    ROUNDING_AS_LARGE = "rounding moves them so far that only another sign or size would show"
    DRIFTED = "rounding has gradually taken them too far apart to show a fault"
    FLIPPED_WHOLE_NUMBERS = "they are whole numbers, which rounding can flip; the model's other outputs agree"
    MISSING_OUTPUT = "the sides return different structures"
    LONE_OUTPUT = "the other model has none like it"
    OTHER_CACHE = "the other side returns no cache, or one of another form"
    LONE_ADDED_LOSS = "the other model adds no such loss, which matters only in train mode"
    MISSING_GRADIENT = "only one side has them"
    ONE_SIDED_DETAIL = "only one side has them; they were compared by their effect"
    FORMAT_1 = "a trace in format 1 holds no written state, and no result that is not a tensor"
    OTHER_WEIGHTS = "the other model trains no equal weights"
    ONLY_BY_NORM = (
        "the other model holds those weights in another arrangement, so only their norms were compared"
    )
    REARRANGED_GRADIENTS = (
        "the other model holds those weights in another arrangement, and their norm or sum differs"
    )
    OTHER_UPSTREAM = "the models' outputs did not get the same gradients; pass --no-backward"
    NO_SHARED_GRADIENT = "the models share no gradient; pass --no-backward"
    MUCH_FOR_QUANTISATION = "they are {error:.1e} apart, which is a lot for quantisation alone"
    ROWS_NOT_TOLD_APART = "its rows and positions could not be told apart"
    OF_THE_WHOLE_BATCH = "it is one number for the whole batch, so a part of the batch has another"
    LIGHT_TOLERANCE = "steps that are saved as sketches cannot be held to {tolerance}"

    # Passes that tested nothing
    NO_OUTPUT = "the model returns no value"
    EMPTY = "empty tensors test nothing; try another batch"
    EMPTY_LATER = "they are empty at a later step"
    NO_NUMBERS = "both sides give only inf or NaN{start}; try another batch, and check the weights"
    NAN_LOSS = "both sides give only inf or NaN, but the gradients hold numbers"
    NO_BACKWARD = "side {side} has none"
    NO_GRADIENT = "nothing has a gradient; pass --no-backward"
    NO_LOSS_GRADIENT = "a light trace lacks the loss's gradient"

    # Dumps
    NOT_DUMPED = "no dumped tensor has its values; dump it, in the shape {shape} or any other layout"
    NOTHING_MATCHES = (
        "none has the values of any of the model's; give the model the same weights and, with --input, the "
        "same batch, and dump the output of {first}"
    )
    DUMP_ENDS = "no dumped tensor has their values; dump the output of {next} next"
    DUMP_GOES_ON = (
        "it is named as the output and has other values, while {partner} has the model's; the port seems to "
        "take a step more at its end. If that is meant, leave this tensor out"
    )
    UNPAIRED_DUMP = "no layer of the model gives their values"

    # Generation
    LOGITS = "they are {error:.1e} apart, and no check of the layers explains that"
    LOGITS_SLIGHTLY = (
        "they are {error:.1e} apart, which is slight, but more than at the steps that were judged"
    )
    OTHER_TOKENS = "generate returned other tokens, and no option or layer accounts for that"
    OTHER_NEXT_TOKENS = "the scripts chose other tokens, though their outputs hardly differ"
    OPTION_OFF = "it was turned off"
    MORE_TOKENS = "only one side made them"
    MORE_TOKENS_ASKED_FOR = "only one side was asked for them"
    OTHER_PROMPTS = "its prompts differ"
    ONE_CACHE = "only one side has a cache; use `compare --generate N` with cache=off on one side"
    AFTER_THE_PARTING = "each trace went on with its own; `compare --against` gives both the same"
    OWN_ROWS = "each rank generates for its own rows"

    # Traces, and scripts
    PREPROCESSING = "the batch came from the trace; pass --input, or record each script with `divergence run`"
    ONE_TRACE = "only one trace has it"
    BEYOND_ONE_TRACE = "it lies before or after what the other trace holds of its run"
    LATER_CALLS = "only `divergence run` follows a script's loop"
    WEIGHTS_ALREADY_DIFFER = (
        "the weights already differ; record both trainings from their start, or resume both alike"
    )
    OTHER_START = (
        "side {side} resumes from weights that the other trace lacks; record side {other} with {option}"
    )
    SUMMARY_JUMP = "they are suddenly {error:.1e} apart, far more than at the steps before"
    JOINED_JUMP = (
        "they are {error:.1e} apart on the same rows in other batches; to find the layer, use one batch size "
        "on both sides, or `compare` with batch=N"
    )
    NOT_JOINED = "the sides batch the rows differently, and these do not add up over rows"
    OTHER_BATCH_SIZE = "the sides batch the rows differently, so these were compared by the results"
    OTHER_FORM = "the sides hold them in other forms, so they were compared by their effect"
    MAY_BE_COMPUTED = "they differ, and the script may have computed them from outputs that had drifted apart"
    NO_FRESH_PROCESS = "a live model cannot be loaded again; pass a reference"
    NO_PADDING = "no padding was found that some rows could go without"
    NEEDS_PADDING = "the model does not run without its padding"

    # Ranks
    UNREAD = "{why}"
    UNREADABLE = "the ranks cannot be put together: {why}"
    UNREAD_VALIDATION = "{why}; it is a call without gradients"
    UNREAD_BUT_COVERED = "{why}; other results cover that"
    BEHIND_UNREAD = "they differ, and the error may come from a layer that could not be read"
    NO_OUTPUT_READ = "none was read"
    ONLY_BY_GRADIENTS = "they were compared only by the weights' gradients"
    CALLS_OF_SOME_RANKS = "only some ranks made these calls"
    OTHER_BATCHING = "the sides batch them differently, as in a validation"
    NO_OPTIMIZER_STEP = "they are read as an optimizer steps after the backward pass, and none did"
