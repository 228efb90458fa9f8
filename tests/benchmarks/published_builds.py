"""The verdict on published models as they are shipped: compiled, exported, quantised and upgraded."""

import contextlib
import functools
import io
import subprocess
import sysconfig
import tempfile
import venv
import warnings
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import divergence
from divergence.spec import Source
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


def quantised_file():
    files = [hf_hub_download(_XENOVA, f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    batch = workloads.minilm()[1]
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "batch.npz"), **{name: value.numpy() for name, value in batch.items()})
        result = divergence.compare(files[0], path, other=files[1])
    causes, excluded = [f.cause for f in result.findings], result.findings[0].excluded
    if causes != ["precision"] or not excluded:
        return False, ", ".join(causes)
    text = f"precision; {len(result.ranking)} nodes ranked, first {result.ranking[0].layer}"
    gain = (
        f"{len(excluded.layers)} excluded take the error from {excluded.before:.3f} to {excluded.after:.3f}"
    )
    return excluded.after < excluded.before, f"{text}; {gain}"


@functools.cache
def older_python():
    """This environment, but with transformers 4.57."""
    folder = Path("build", "transformers-4").resolve()
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "rest.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", "transformers==4.57.1"], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def upgraded(name, generates=True):
    source = Source(
        name, text=("The old lighthouse keeper", "translate English to German: Good morning to you")
    )
    devices = f"cpu+python={older_python()},cpu"
    results = {"forward and backward": divergence.compare(source, devices=devices)}
    if generates:
        results["for 16 tokens"] = divergence.compare(source, devices=devices, generate=16)
    text = "; ".join(f"{result.verdict}, {what}" for what, result in results.items())
    return not any(result.exit_status for result in results.values()), text


_XENOVA, _MINILM, _OLDER = (
    "Xenova/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "transformers 4.57.1",
)
BUILDS = {
    ("microsoft/resnet-50", "`compile=on`"): compiled,
    ("microsoft/resnet-50", "its ONNX export, by dynamo"): lambda: exported(dynamo=True),
    ("microsoft/resnet-50", "its ONNX export, by tracing"): lambda: exported(dynamo=False),
    (_MINILM, "its dynamic int8 version"): quantised,
    (_XENOVA, "its quantised ONNX file"): quantised_file,
    ("distilbert/distilgpt2", _OLDER): lambda: upgraded("distilbert/distilgpt2"),
    ("google-t5/t5-small", _OLDER): lambda: upgraded("google-t5/t5-small"),
    (_MINILM, _OLDER): lambda: upgraded(_MINILM, generates=False),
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
