"""One real result of each kind, for the tests of the first screens. Each writes to the working folder."""

import copy
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import divergence
from tests.conftest import ROOT, needs
from tests.support import builds, catalogue, language, ranks, zoo
from tests.support.cases import CASES
from tests.support.faults import FAULTY, planted, scaled

KINDS = {}


def kind(*words):
    """`words` are what every format must say on its first screen."""

    def register(make):
        KINDS[make.__name__] = make, words
        return make

    return register


@kind("agree to within rounding", "Nothing is broken")
def healthy():
    return divergence.compare(*zoo.cnn(), devices=f"cpu,{FAULTY}", backward=False, output="result.h5")


@kind("real fault", "kernel (confirmed)", f"{FAULTY} is", "rounding explains up to", "median")
def wrong_kernel():
    case = CASES["scaled by 1e-4"]
    with case.fault():
        return divergence.compare(*case.build(), devices=case.devices, output="result.h5")


@kind("TF32 only", "Nothing is broken", "--allow precision")
def tf32():
    return divergence.compare(*zoo.cnn(), devices="cpu,cpu+tf32=emulate", output="result.h5")


@kind("overflow", "widen(")
def overflow():
    case = CASES["overflow"]
    return divergence.compare(*case.build(), devices=case.devices, output="result.h5")


@kind("part at the", "new token", "(float32) or", "(bfloat16)", "Nothing is broken", "--allow tie")
def token_flip():
    needs("transformers")
    devices = "cpu,cpu+dtype=bfloat16"
    return divergence.compare(*language.llama(), devices=devices, generate=40, output="result.h5")


@kind("largest error comes from layer 4", "Nothing is broken", "median")
def quantised():
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())))[:-1]
    with torch.no_grad():
        model[2].weight[0], model[2].bias[0], model[4].weight[0, 0] = 0, 0, 8
    other = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    return divergence.compare(model, torch.randn(16, 64), other=other, output="result.h5")


@kind("blocks.1", "compute different things", "builds.py")
def two_models():
    model, x = builds.encoder()
    return divergence.compare(model, x, other=builds.port([1], gelu="tanh")[0], output="result.h5")


@kind("in cloud.h5", "in laptop.h5", "train mode")
def two_machines():
    model, x = zoo.cnn()
    with divergence.record("cloud.h5"), torch.no_grad():
        model.eval()(x)
    with divergence.record("laptop.h5"), torch.no_grad():
        model.train()(x)
    return divergence.diff("cloud.h5", "laptop.h5", output="result.h5")


@kind("blocks.1.act", "real fault", "keep_uncompiled('blocks.1.act')")
def compiled():
    return divergence.compare(*builds.encoder(), devices="cpu,cpu+compile=wrong_forward", output="result.h5")


@kind("pool", "the export is at fault", "model.onnx")
def onnx():
    needs("onnx", "onnxruntime")
    torch.manual_seed(0)
    model = zoo.chain(conv=nn.Conv2d(3, 4, 3), pool=nn.AvgPool2d(2, divisor_override=3))
    x = torch.randn(2, 3, 10, 10)
    torch.onnx.export(model, (x,), "model.onnx", dynamo=False)
    return divergence.compare(model, x, other="model.onnx", output="result.h5")


@kind("conv", "different weights", "skip_mismatch")
def keras():
    needs("keras")
    from tests.support import keras_zoo

    model, x = keras_zoo.cnn()
    keras_zoo.record((model, x), "eval", "cpu", Path("cloud.h5"))
    kernel = model.get_layer("conv").kernel
    kernel.assign(kernel * 1.5)
    keras_zoo.record((model, x), "eval", "cpu", Path("laptop.h5"))
    return divergence.diff("cloud.h5", "laptop.h5", output="result.h5")


@kind("layers.0.mlp.down", "2 times as large in one-summed", "ranks 0")
def sharded():
    ranks.train(ranks.JOBS["one-summed"].alone, "one-process.h5")
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [*ranks.torchrun(2), ranks.__file__, ".", "one-summed"]
    subprocess.run(command, capture_output=True, env=variables, check=True, timeout=300)
    return divergence.diff("one-process.h5", "one-summed.h5", output="result.h5")


@kind("the dump's norm has other values", "compute different things")
def dump():
    torch.manual_seed(0)
    model = zoo.chain(first=nn.Linear(32, 32), norm=nn.LayerNorm(32), last=nn.Linear(32, 8))
    port, x, tensors = copy.deepcopy(model), torch.randn(6, 32), {}
    port.norm.eps, y = 1e-2, x
    for name, layer in port.named_children():
        y = layer(y)
        tensors[name] = y.detach().numpy()
    np.savez("dump.npz", **tensors)
    return divergence.compare(model, x, against="dump.npz", output="result.h5")


@kind("Wrong", "conv2d 3x3")
def check():
    with pytest.MonkeyPatch.context() as patch, planted("convolution", scaled(1.001)):
        return catalogue.checked(patch, FAULTY, "conv2d 3x3", "relu")


@kind("could not check", "this is not agreement", "the batch holds NaN")
def inconclusive():
    model, x = zoo.cnn()
    return divergence.compare(model, x * torch.nan, devices=f"cpu,{FAULTY}", output="result.h5")
