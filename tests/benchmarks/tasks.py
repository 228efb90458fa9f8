"""One timed task in a process of its own: `python -m tests.benchmarks.tasks TASK [WORKLOAD A,B]`.

It prints its CPU and wall seconds, bytes written and peak memory as JSON.
Imports, loading and a small warm-up are not timed.
"""

import json
import resource
import sys
import tempfile
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn

import divergence
from divergence import commands
from divergence.numerics.formats import Array
from divergence.numerics.measure import measure
from divergence.sides.subjects import Live
from divergence.spec import Job, parse_pair
from tests.benchmarks import peers


def timed(action):
    start = time.process_time()
    outcome = action()
    return time.process_time() - start, outcome


def bytes_written():
    """By this process, to any file. It needs Linux."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def on_a_model(task, name, devices, folder):
    from tests.benchmarks import published, workloads

    build, sides = getattr(workloads, name), parse_pair(devices)
    model, batch = build()
    texts = [str(side) for side in sides]
    for text in texts[::-1]:
        peers.plain(model.eval(), {key: value[:1] for key, value in batch.items()}, text)
    model.zero_grad()
    layer = next(layer for known, layer in published.TARGETS.values() if known is build)
    request = commands.Request(folder / "result.h5")
    actions = {
        "plain": lambda: [timed(lambda text=text: peers.plain(model, batch, text))[0] for text in texts],
        "compare": lambda: divergence.compare(model, batch, devices=devices, output=request.output),
        "light": lambda: divergence.compare(model, batch, devices=devices, output=request.output, light=True),
        "record": lambda: commands.record_side(request, Live(model, batch), Job(), sides[0], False, 0),
        "hooks": lambda: peers.hooks(model, batch, texts),
        "torchlens": lambda: peers.torchlens(model, batch, texts),
    }
    if task == "torchlens":
        import torchlens  # noqa: F401
    with published.fault(model, layer, "forward", sides[1]) if task == "fault" else nullcontext():
        start, written = time.perf_counter(), bytes_written()
        seconds, outcome = timed(actions.get(task, actions["compare"]))
        wall, written = time.perf_counter() - start, bytes_written() - written
    if task in ("compare", "light", "record", "fault"):
        found = [(finding.layer, finding.confirmed) for finding in outcome.findings]
        assert found == [(layer, True)] * (task == "fault"), found
    return {
        "seconds": seconds,
        "wall": wall,
        "written": written,
        "first_share": outcome[0] / seconds if task == "plain" else None,
        "alarm": task in ("hooks", "torchlens") and bool(outcome),
    }


def metrics(_):
    """ULP percentiles, relative error and the worst element of 50 million pairs, against one memory copy."""
    generator = np.random.default_rng(0)
    a = generator.standard_normal(50_000_000, np.float32)
    b = a + generator.standard_normal(a.size, np.float32) * 3e-7
    copy = min(timed(a.copy)[0] for _ in range(5))
    seconds = timed(lambda: measure(Array.of(a), Array.of(b), ulp=True))[0]
    tracemalloc.start()
    measure(Array.of(a), Array.of(b), ulp=True)
    return {"copies": seconds / copy, "extra": tracemalloc.get_traced_memory()[1] / 1e6}


def deep_stack(calls):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(m for _ in range(calls // 2) for m in (nn.Conv1d(16, 16, 3, padding=1), nn.LayerNorm(64)))
    )
    with torch.no_grad():  # near the identity, so that a deep stack does not amplify rounding
        for convolution in model[::2]:
            convolution.weight.mul_(0.01)[:, :, 1] += torch.eye(16)
            convolution.bias.zero_()
    return model


def scaling(devices, folder):
    def seconds(calls, batch):
        model, x = deep_stack(calls), torch.randn(batch, 16, 64)
        taken, result = timed(lambda: divergence.compare(model, x, devices=devices, output=folder / "r.h5"))
        assert result.verdict == "rounding", result.findings
        return taken

    def plain_seconds(calls):
        model, x, sides = deep_stack(calls), torch.randn(4, 16, 64), parse_pair(devices)
        return min(timed(lambda: [peers.plain(model, x, str(side)) for side in sides])[0] for _ in range(3))

    seconds(10, 4)
    blocks = seconds(1000, 4)
    return {
        "blocks": blocks / plain_seconds(1000),
        "layers": seconds(5000, 4) / seconds(500, 4),
        "batch": seconds(50, 640) / seconds(50, 64),
    }


def generation(folder):
    """64 tokens of SmolLM2 on two kinds of attention, against one plain generation on each."""
    from tests.benchmarks import published_language as language

    model, batch = language.decoder(language.SMOLLM, prompts=language.PROMPTS[:1])

    def plain(attention, count=64):
        model.set_attn_implementation(attention)
        return timed(lambda: model.generate(**batch, max_new_tokens=count, do_sample=False))[0]

    plain("sdpa", 2)
    seconds, path = plain("eager") + plain("sdpa"), folder / "result.h5"
    taken, result = timed(
        lambda: divergence.compare(model, batch, devices="cpu,cpu+attention=eager", generate=64, output=path)
    )
    assert (result.verdict, result.generation[0].compared) == ("rounding", 64), result.findings
    return {"times": taken / seconds, "size": path.stat().st_size / 1e6}


def main(task, *words):
    with tempfile.TemporaryDirectory() as folder:
        special = {"metrics": metrics, "scaling": scaling, "generation": generation}
        figures = (
            special[task](*words, Path(folder)) if task in special else on_a_model(task, *words, Path(folder))
        )
    print(json.dumps({**figures, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
