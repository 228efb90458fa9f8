"""The verdict on published models as they are shipped: compiled, exported to ONNX, and quantised."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import divergence
from tests.benchmarks import workloads


def compiled():
    model, batch = workloads.resnet()
    result = divergence.compare(model, batch, devices="cpu,cpu+compile=on")
    return result.verdict == "rounding", f"{result.verdict}, forward and backward"


def exported(dynamo):
    model, batch = workloads.resnet()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(model.eval(), (), path, kwargs=batch, dynamo=dynamo)
        result = divergence.compare(model, batch, other=path)
    layers = {pair.layer for pair in result.pairing}
    return result.verdict == "rounding", f"{result.verdict}, with {len(layers)} layers paired"


@torch.no_grad()
def ranked_by_plain_torch(model, batch):
    """Quantise one layer at a time, and take the error of the worst output."""

    def error(name):
        results = torch.ao.quantization.quantize_dynamic(model, {name})(**batch)
        return max(float((results[key] - right[key]).norm() / right[key].norm()) for key in right)

    right = model.eval()(**batch)
    return {name: error(name) for name, layer in model.named_modules() if type(layer) is nn.Linear}


def quantised():
    model, batch = workloads.minilm()
    result = divergence.compare(
        model, batch, other=torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    )
    plain = ranked_by_plain_torch(model, batch)
    order = sorted(plain, key=plain.get, reverse=True)
    causes, agreeing = (
        [f.cause for f in result.findings],
        sum(map(str.__eq__, result.findings[0].layers, order)),
    )
    text = f"{', '.join(causes)}; {agreeing} of {len(order)} layers in the place that plain torch gives them"
    return (causes, agreeing) == (["precision"], len(order)), text


BUILDS = {
    ("microsoft/resnet-50", "`compile=on`"): compiled,
    ("microsoft/resnet-50", "its ONNX export, by dynamo"): lambda: exported(dynamo=True),
    ("microsoft/resnet-50", "its ONNX export, by tracing"): lambda: exported(dynamo=False),
    ("sentence-transformers/all-MiniLM-L6-v2", "its dynamic int8 version"): quantised,
}


def table(names):
    """Prints the rows of the models with those parts in their names, and gives how many are wrong."""
    print("\n| Model | Against | Result |\n|---|---|---|")
    failures = 0
    for (name, other), check in BUILDS.items():
        if not names or any(part in name for part in names):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch.ao and the tracing exporter are deprecated
                is_right, text = check()
            failures += not is_right
            print(f"| {name} | {other} | {text if is_right else f'WRONG: {text}'} |", flush=True)
    return failures
