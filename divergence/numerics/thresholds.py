"""The thresholds that decide a verdict. Numbers that only choose words or bound work stay with their code,
and so do small factors of a formula, such as 2 for two sides.

A `Most` is loosened by making it larger, and a `Least` by making it smaller. `make test-thresholds` loosens
one tenfold and requires a test to fail. A section's margin is the largest share of its limit that a healthy
case took up, as `make margins` prints it. docs/benchmarks.md lists the cases.
"""

from typing import Annotated

Most = Annotated[float, "most"]
Least = Annotated[float, "least"]

# For every rule

# No limit lets one side's tensor be this much larger than the other's, and a wider one means "cannot tell".
GROSS: Most = 0.2
# A tensor that is this many times its own norm from the other has the other sign. Unrelated ones are at 1.4.
REVERSED: Most = 1.7
# Fewer elements than this are in any ratio by chance.
FEW_ELEMENTS: Most = 16
# One error is clearly smaller than another if it is this many times smaller.
CLEARLY: Most = 4
# A distance that is estimated from sketches is seldom off by more than this factor.
SKETCH_ERROR: Most = 2

# One call on the same inputs, against its noise floor. Margin: 0.67

# How many noise floors a kernel may be off. 16-bit kernels accumulate in float32, so they need fewer.
FLOORS: Most = 256
FLOORS_16_BIT: Most = 8
# How many times further than the whole tensor its worst element and its worst row may stray.
WORST_ELEMENT: Most = 4
WORST_ROW: Most = 16
WORST_ROW_16_BIT: Most = 2
# Rounding leans by chance. This many standard deviations of that are left out, and it takes so many elements.
LEAN_SIGMAS: Most = 3
LEAN_ELEMENTS: Most = 48
# The share of a 16-bit limit that may be a lean, and the margin on the lean that rounded constants give.
LEAN_SHARE_16_BIT: Most = 1 / 16
LEAN_OF_CONSTANTS: Most = 1.5
# The margin on the jumps that loud noise trips behind a kink.
TRIPPED_JUMPS: Most = 2
# The share of its limit past which a compiled piece is looked into. Its floor adds up many layers'.
PIECE_SHARE: Most = 1 / 16
PIECE_SHARE_16_BIT: Most = 1 / 3
# A layer of several ops whose error is this many least limits has each op tested alone.
OPS_TESTED_FROM: Most = 2
# A layer whose forward pass rounding moves this far can have any gradient.
CHAOTIC_FORWARD: Least = 0.1
# A convolution's algorithm may lose this many times the root of a rounding unit without being wrong.
INEXACT_ALGORITHM: Most = 40
# Two sides of one dtype are not equally right if one is this many times as far from float64.
FURTHER_FROM_FLOAT64: Most = 30

# Results, against the rounding control. Margin: 0.28

# How many times as far as its control a tensor may move. A tensor of n elements gets 10 ** (this / n) if that
# is more, since few elements make a noisy sample.
CONTROL_MARGIN: Most = 4
SMALL_TENSOR_DIGITS: Most = 4
# The margin where that takes the limit for all results of a kind past `GROSS`.
WIDE_CONTROL_MARGIN: Most = 2
# Behind a kink, the control moves a gradient by one element, but by no more than this.
LARGEST_FLIP: Most = 0.08
# How many roundings of the weights an update may be apart by.
WEIGHT_ROUNDINGS: Most = 4
# Adam steps by a gradient's sign, so its updates may be this many times the root of the noise apart.
SIGN_GAIN: Most = 30

# An inherited error, where there is no control or the sides ran on their own inputs. Margin: 0.27

# How much one layer may magnify an error, and a gradient's along its most sensitive direction.
LAYER_GAIN: Most = 32
GRADIENT_GAIN: Most = 1024
# The same for a layer that has no control at all.
UNKNOWN_GAIN: Most = 100
# The same for a script's own code, such as a loss or the update of a sampler.
SCRIPT_GAIN: Most = 1e4
CARRIED_GAIN: Most = 1000
# A value crosses a threshold with a chance of about its error, so the jump is bounded by the error's root.
CROSSING_GAIN: Most = 100
# Once the weights have parted, a layer's jump of this size proves nothing.
SLIGHT_JUMP: Most = 0.01
# Weights that differ by less than this were computed on each machine, not loaded from another file.
LAST_BITS: Most = 1e-6

# Results from step to step. Margin: 0.57

# Rounding grows gradually: a gap may be this many times the widest so far.
DRIFT_JUMP: Most = 8
# Behind kinks, gradients may be this many times the root of the outputs' gap apart, and updates likewise.
DRIFT_ROOT_GAIN: Most = 8
# Adam makes whole steps out of gradients that are all rounding, so updates may always be this far apart.
DRIFT_UPDATES: Most = 0.5
# Results that have drifted further apart than this can no longer be judged.
DRIFT_LOST: Least = 0.3
# Outputs that have drifted so far must still keep their norm: it may not change by this many times itself.
DRIFT_LOST_NORM: Most = 3
# Rounding flips a chosen token with a chance of at most this many times the gap of the outputs.
TOKEN_FLIP_GAIN: Most = 1000
# A change of the weights between two optimizer steps counts from this share of their norm.
MOVED_BETWEEN_STEPS: Most = 0.01
# An input that was equal in so many calls, while the outputs were not, may only differ about as they do.
INDEPENDENT_CALLS: Most = 3
# Gradients that have fallen to this share of their largest norm may be scaled as a whole by rounding.
VANISHED_GRADIENT: Most = 0.01
# Two machines' summaries of the same tensor are no further apart than this.
SUMMARY_RESOLUTION: Most = 2e-5

# A script's loss and optimizer. Margin: 0.17 for the loss, 0.02 for an update

# A loss may always differ by this share, and by this many times the typical error of an output element.
LOSS: Most = 1e-3
LOSS_PER_OUTPUT_ERROR: Most = 2
# An update against float64's. A bias correction such as 1 - 0.999**step loses three digits.
UPDATE_FLOAT32: Most = 2.5e-4
UPDATE_FLOAT64: Most = 1e-9
UPDATE_WORST_ELEMENT: Most = 16
# The share of a step that the weights' dtype may lose.
LOST_UPDATE: Most = 0.25
# With equal gradients, all weights together must move alike to this share, plus this many gradients' gaps.
MOVES: Most = 1e-3
MOVES_PER_GRADIENT_GAP: Most = 10
# The same under Adam, once the gradients differ at all, and for one weight by itself.
MOVES_ADAPTIVE: Most = 0.25
MOVES_OF_ONE_WEIGHT: Most = 0.95
# Gradients that are further apart than this say nothing about the moves.
MOVES_GRADIENT_GAP: Least = 0.01
# Weights that first appear during a training are unrelated from this gap on.
UNRELATED_WEIGHTS: Most = 0.5
# An average of weights may part this many times as far as all the updates did.
AVERAGE_GAIN: Most = 30
# A change outside the optimizer's step counts from this many times what a sketch can resolve.
OUTSIDE_THE_STEP: Most = 64

# Generation. Margin: 0.16 for a flipped token

# A step's logits may be this many times as far apart as those of a step whose layers were judged.
LOGITS_JUMP: Most = 4
# Two tokens may swap places by this many of the usual shifts without a look at the layers.
TOKEN_SWING: Most = 8

# Two models. Margin: 0.33

# How many times the error of rounding to its bit width a quantised layer may have.
BIT_WIDTH_MARGIN: Most = 3

# Ranks

# An explanation must leave no more than one part in this many of a difference.
EXPLAINED_PARTS: Most = 10
# Replicas that get the same gradients stay this close, as a share of the weight's norm.
REPLICA_DRIFT: Most = 1e-6
# How far apart a kink may have taken tensors that could not be read.
UNREAD_GAP: Most = 0.01
