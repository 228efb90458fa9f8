"""Time and memory of `compare` on an unrolled loop. Its arguments are counts of calls: 5000 50000."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import divergence

PAIR = "cpu,cpu+onednn=off"


class Unrolled(nn.Module):
    """It returns every state, so that no call's gradient vanishes."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Conv1d(16, 16, 3, padding=1)

    def forward(self, sequence):
        states = [torch.zeros_like(sequence[0])]
        for x in sequence.unbind():
            states.append(torch.tanh(self.cell(states[-1]) + x))
        return torch.stack(states[1:])


def compare(calls):
    """Prints the CPU seconds, and the bytes that it added to the peak memory."""
    torch.manual_seed(0)
    model = Unrolled()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.h5")
        divergence.compare(model, torch.randn(10, 2, 16, 8), devices=PAIR, output=path)
        memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        result = divergence.compare(model, torch.randn(calls, 2, 16, 8), devices=PAIR, output=path)
    assert (result.verdict, result.calls, result.coverage) == ("rounding", calls + 1, 1), result.findings
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    print(json.dumps([time.process_time() - start, 1024 * memory]))


def main(counts):
    print("| Calls | CPU time | For each call | Added peak memory | For each call |\n|---|---|---|---|---|")
    for calls in map(int, counts):
        command = [sys.executable, "-c", f"from tests.benchmarks.loop import compare; compare({calls})"]
        seconds, memory = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        taken = f"{seconds:.0f} s | {1e3 * seconds / calls:.1f} ms"
        print(f"| {calls:,} | {taken} | {memory / 1e6:,.0f} MB | {memory / calls / 1e3:.0f} kB |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["5000", "50000"])
