"""The traces in fixtures/cuda. With CUDA, `python -m tests.support.cuda_traces FOLDER` records them."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from divergence import commands
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec
from tests.support import zoo
from tests.support.faults import planted, scaled, weight_is


def with_portable_weights(model):
    """torch's own random numbers may change with its release and the processor. These do not."""
    numbers = np.random.RandomState(0)
    with torch.no_grad():
        for weight in model.parameters():
            bound = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.5
            weight.copy_(torch.from_numpy(numbers.uniform(-bound, bound, weight.shape)))
    return model


def convolutions():
    torch.manual_seed(0)
    layers = {"a": nn.Conv2d(32, 32, 3, padding=1), "act": nn.ReLU(), "b": nn.Conv2d(32, 16, 3, padding=1)}
    return zoo.chain(norm=nn.BatchNorm2d(32), **layers), torch.randn(2, 32, 12, 12)


def bilstm():
    model, ids = zoo.bilstm()
    model.scale = torch.tensor([0.5, 0.75, 1.25, 1.5])
    return model, ids


def wrong_convolution():
    return planted(
        "convolution", scaled(1.0002), weight_is(16, 32), "CUDA", lambda x: x.dtype == torch.float32
    )


# name: the model, the side, train mode, and what is done to torch meanwhile
TRACES = {
    "convolutions": (convolutions, "cuda+tf32=off", True, contextlib.nullcontext),
    "convolutions-default": (convolutions, "cuda", False, contextlib.nullcontext),
    "convolutions-planted": (convolutions, "cuda+tf32=off", False, wrong_convolution),
    "bilstm": (bilstm, "cuda+tf32=off", True, contextlib.nullcontext),
    "bilstm-default": (bilstm, "cuda", False, contextlib.nullcontext),
    "transformer": (zoo.transformer, "cuda+tf32=off", False, contextlib.nullcontext),
    "attention-float16": (zoo.attention, "cuda+autocast=float16", False, contextlib.nullcontext),
}


def model_of(name):
    return with_portable_weights(TRACES[name][0]()[0])


def record(name, folder):
    build, side, train, meanwhile = TRACES[name]
    request = commands.Request(folder / f"{name}.h5")
    with meanwhile():
        return commands.record_side(
            request, Live(model_of(name), build()[1]), Job(train), SideSpec.parse(side), False, 0
        )


if __name__ == "__main__":
    for name in TRACES:
        print(name, record(name, Path(sys.argv[1])).verdict)
