"""Sizes and memory at scale: a billion parameters, 2**31 elements, light traces and long trainings."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from divergence.numerics.formats import Array
from divergence.numerics.measure import measure

PAIR = "cpu,cpu+onednn=off+sdpa=math"
WORKLOADS = "tests.benchmarks.workloads"
BILSTM = "tests.support.zoo:bilstm --train"
COMMANDS = {
    "1.1 billion parameters, `compare`": f"compare {WORKLOADS}:billion --devices {PAIR}",
    "ResNet-50, `record`": f"record {WORKLOADS}:resnet",
    "ResNet-50, `record --light`": f"record {WORKLOADS}:resnet --light",
    "BiLSTM, `record --steps 100`": f"record {BILSTM} --steps 100",
    "BiLSTM, `record --steps 1000`": f"record {BILSTM} --steps 1000",
    "BiLSTM, `compare --steps 100`": f"compare {BILSTM} --steps 100 --devices {PAIR}",
    "BiLSTM, `compare --steps 1000`": f"compare {BILSTM} --steps 1000 --devices {PAIR}",
}


def huge():
    """One element past index 2**31 is three ULP off."""
    size = 2**31 + 10
    a = np.full(size, 0x3F80, np.uint16)  # 1.0 in bfloat16
    b = a.copy()
    b[-1] += 3
    found = measure(Array("bfloat16", a), Array("bfloat16", b), ulp=True)
    assert (found.ulp.median, found.ulp.max, sum(found.ulp.histogram)) == (0, 3, size)
    assert np.isclose(found.rel, 3 * 2.0**-7 / size**0.5) and np.isclose(found.worst, 3 * 2.0**-8)
    print(f"The metrics of {size:,} elements are correct.")


def main(*wanted):
    print("| Command | Exit status | File | Peak memory |\n|---|---|---|---|")
    for label, words in COMMANDS.items():
        if wanted and not any(word in label for word in wanted):
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "out.h5")
            command = [sys.executable, "-m", "divergence", *words.split(), "-o", path]
            process = subprocess.Popen(command, stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            size = f"{path.stat().st_size / 1e6:,.1f} MB" if path.exists() else "none"
            memory = f"{usage.ru_maxrss / 1e3:,.0f} MB"
            print(f"| {label} | {os.waitstatus_to_exitcode(status)} | {size} | {memory} |", flush=True)
    if not wanted or "huge" in wanted:
        huge()


if __name__ == "__main__":
    main(*sys.argv[1:])
