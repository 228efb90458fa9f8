"""The verdict on published models: healthy pairs, then a fault of 2e-4 planted mid-network."""

import argparse

import torch

import divergence
from tests.benchmarks import published_builds, published_language, workloads
from tests.support.faults import planted, scaled

KERNELS = "cpu,cpu+onednn=off+sdpa=math"
# Whether to run backward: without bfloat16 instructions, a CPU takes many minutes over those matmuls.
HEALTHY = {KERNELS: True, "cpu,cpu+autocast=bfloat16": False}
FAULT = 1 + 2e-4
TARGETS = {
    "microsoft/resnet-50": (workloads.resnet, "resnet.encoder.stages.2.layers.1.layer.1.convolution"),
    "distilbert/distilgpt2": (workloads.gpt2, "transformer.h.3.mlp.c_fc"),
    "sentence-transformers/all-MiniLM-L6-v2": (workloads.minilm, "encoder.layer.3.intermediate.dense"),
    "openai/whisper-tiny": (workloads.whisper, "model.encoder.layers.2.fc1"),
}


def fault(model, layer, phase, side=None):
    """Scale one layer's result, or its input gradient. The layer is known by its weight's values."""
    weight = model.get_submodule(layer).weight.detach()
    size, corner = weight.numel(), weight.reshape(-1)[0].item()
    op, position, which = {
        (4, "forward"): ("convolution", 1, None),
        (4, "backward"): ("convolution_backward", 2, 0),
        (2, "forward"): ("addmm", 2, None),
        (2, "backward"): ("mm", 1, None),
    }[weight.dim(), phase]

    def when(*args):
        other = args[position]
        return other.numel() == size and other[(0,) * other.dim()].item() == corner

    if side and side.device_type == "cuda":
        return planted(op, scaled(FAULT, which), when, "CUDA", lambda x: x.dtype == torch.float32)
    return planted(op, scaled(FAULT, which), when)


def closest(result):
    """The largest share of its limit that any healthy layer's own error takes."""
    return max((row.own / row.limit for row in result.rows if row.own and row.limit), default=0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of model names; all by default")
    names = parser.parse_args().names
    print(f"torch {torch.__version__}\n")
    print("| Model | Calls | Other kernels | bfloat16 autocast, forward | Forward fault | Backward fault |")
    print("|---|---|---|---|---|---|")
    failures = 0
    for name, (build, layer) in TARGETS.items():
        if names and not any(part in name for part in names):
            continue
        model, batch = build()
        cells = []
        for devices, backward in HEALTHY.items():
            result = divergence.compare(model, batch, devices=devices, backward=backward)
            failures += result.exit_status != 0
            blamed = [(f.layer, f.phase, f.cause) for f in result.findings]
            cells.append(f"{result.verdict} ({blamed or f'{closest(result):.2f}'})")
        for phase in ("forward", "backward"):
            with fault(model, layer, phase):
                found = [
                    (f.layer, f.phase, f.side)
                    for f in divergence.compare(model, batch, devices=KERNELS).findings
                ]
            failures += found != [(layer, phase, 1)]
            cells.append("placed, alone" if found == [(layer, phase, 1)] else f"WRONG: {found}")
        print(f"| {name} | {result.calls} | {' | '.join(cells)} |", flush=True)
    failures += published_builds.table(names) + published_language.table(names)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
