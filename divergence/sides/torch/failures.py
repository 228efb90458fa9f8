"""What to tell the user when a torch model raises."""

from __future__ import annotations

import re

import torch

from divergence.errors import DivergenceError, summary
from divergence.sides.loading.formats import listed
from divergence.sides.torch.capture.capture import Capture
from divergence.sides.torch.subject import Subject
from divergence.spec import SideSpec
from divergence.trace.schema import COMPILED, Recording


def does_not_fit(name: str, model: torch.nn.Module, weights: list[str]) -> DivergenceError:
    return DivergenceError(
        f"The weights of {name} do not fit {type(model).__name__}.\n"
        f"  Missing or misshapen: {listed(weights)}\n"
        "Correct `architectures` and the sizes in config.json, or load it in a function: file.py:name."
    )


def require_loaded(subject: Subject, recording: Recording) -> None:
    """A checkpoint may lack a weight that the pass does not read. Compiled calls do not say."""
    read = {name for call in recording.calls if COMPILED not in call.ops for name in call.uses}
    if lacking := [name for name in subject.missing if name in read]:
        raise does_not_fit(subject.description, subject.model, lacking)


def explain(error: Exception, side: SideSpec, subject: Subject, capture: Capture | None) -> DivergenceError:
    """The model's own failure, with the layer, the shapes and what to do."""
    text, where = summary(error), "The model"
    if capture and capture.failed:
        name, shapes = capture.failed
        layer = subject.layers[name]
        weight = getattr(layer, "weight", None)
        sizes = f" and a weight of shape {tuple(weight.shape)}" if isinstance(weight, torch.Tensor) else ""
        given = ", ".join(map(str, shapes[:4])) or "none"
        who = f"Layer {name!r}" if name else "The model"
        where = f"{who} ({type(layer).__name__}), given shape {given}{sizes},"
    elif capture and capture.recording.backward:
        last = capture.recording.entries[-1]
        where = f"The backward pass, on reaching layer {last.layer!r},"
    if isinstance(error, MemoryError) or re.search("(out of|can't allocate|not enough) memory", text, re.I):
        remedy = "Use a smaller batch or --no-backward."
    elif (inner := getattr(error, "inner_exception", None)) is not None:
        text = f"its compiler raised {summary(inner)}"
        remedy = "Try compile=aot_eager or compile=off. On a CPU, Inductor needs a C++ compiler."
    elif isinstance(error, OSError):
        remedy = "The model's own code could not read or write something. Check what it opens."
    elif 'missing the required "forward"' in text:
        remedy = "That module has no forward method. Name the one to call with --method."
    elif "does not have a deterministic implementation" in text:
        remedy = "Drop deterministic=on."
    elif isinstance(error, NotImplementedError) or re.search(
        "not (currently )?implemented|No available kernel|dtypes? not supported|Unsupported dtype", text
    ):
        remedy = "This side lacks that op. Choose another device, dtype or setting."
    elif re.search("same device|Input type|device type", text) or (side.get("dtype") and "dtype" in text):
        remedy = "The model's code fixes a device or dtype. Make its tensors follow the input's."
    elif (capture and capture.recording.backward) or "grad" in text:
        remedy = "If only inference matters, pass --no-backward."
    else:
        origin = subject.batch_description or "the other side's"
        remedy = f"The batch was {origin}. If that is wrong, pass --input or --shape."
    if subject.batch_is_a_guess and "--input" not in remedy:
        remedy += " The batch was a guess; give your own with --input."
    return DivergenceError(f"{where} failed on {side}: {text}\n{remedy}")
