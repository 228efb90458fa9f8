"""What `run` adds to each step of a ResNet-50's training, past the steps that it records by layer."""

import tempfile
import time
from pathlib import Path
from statistics import median

import h5py
import torch
import torch.nn.functional as F

import divergence
from tests.benchmarks import workloads

STEPS, ROUNDS = 6, 3


def seconds_a_step(model, optimizer, batch):
    """The median, so that it leaves out the first step, which is recorded by layer."""
    taken = []
    for _ in range(STEPS):
        start = time.process_time()
        optimizer.zero_grad()
        F.cross_entropy(model(**batch).logits, torch.arange(len(batch["pixel_values"]))).backward()
        optimizer.step()
        taken.append(time.process_time() - start)
    return median(taken)


def main():
    model, batch = workloads.resnet()
    training = model.train(), torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), batch
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.h5")
        for _ in range(ROUNDS):
            alone = seconds_a_step(*training)
            with divergence.record(path, steps=1, light=True, depth=1):
                ratios.append(seconds_a_step(*training) / alone)
        with h5py.File(path) as file:
            size = file["summaries/0"].id.get_storage_size() / STEPS
    print(f"CPU time over a plain step: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"Bytes for each step: {size:,.0f}")


if __name__ == "__main__":
    main()
