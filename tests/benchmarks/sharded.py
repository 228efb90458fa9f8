"""The size of each rank's trace and the cost of `diff`, for a Llama on 2, 4 and 8 ranks over gloo."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import divergence
from tests.support.ranks import torchrun

ROWS, LENGTH, STEPS, COUNTS = 16, 128, 3, (2, 4, 8)
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "num_attention_heads": 8}


def train(path, light):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, use_cache=False, **SIZES))
    batches = torch.randint(2048, (STEPS, ROWS, LENGTH))
    if dist.is_initialized():
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        batches = batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with divergence.record(path, steps=STEPS, light=light) if path else nullcontext():
        for ids in batches:
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()


def record(folder, name):
    for kind in ("full", "light"):
        train(Path(folder, f"{kind}-{name}.h5"), kind == "light")


def cpu_seconds(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def peak_bytes(work, *arguments):
    """Of Python's and NumPy's own allocations."""
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    train(None, False)  # a warm-up
    plain, _ = cpu_seconds(train, None, False)
    print(f"The plain steps take {plain:.1f} s on one process.\n")
    print("| Trace | Ranks | Each rank's file | `diff`, over those steps | Its memory | Verdict |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        record(folder, 1)
        for count in COUNTS:
            command = [*torchrun(count), "-m", __spec__.name, folder]
            subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
        for kind in ("full", "light"):
            one = Path(folder, f"{kind}-1.h5")
            print(f"| {kind} | 1 | {one.stat().st_size / 1e6:.2f} MB | | | |")
            for count in COUNTS:
                many = Path(folder, f"{kind}-{count}.h5")
                seconds, result = cpu_seconds(divergence.diff, one, many)
                size, memory = (
                    many.with_suffix(".rank0.h5").stat().st_size,
                    peak_bytes(divergence.diff, one, many),
                )
                figures = f"{size / 1e6:.2f} MB | {seconds / plain:.2f} | {memory / 1e6:.0f} MB"
                print(f"| {kind} | {count} | {figures} | {result.verdict} |")


if __name__ == "__main__" and "RANK" in os.environ:
    dist.init_process_group("gloo")
    record(sys.argv[1], dist.get_world_size())
    dist.destroy_process_group()
elif __name__ == "__main__":
    main()
