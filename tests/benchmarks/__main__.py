"""`make bench`: cost as ratios to plain passes, as medians over rounds, then the right answers."""

import argparse
import importlib.util
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median

WORKLOADS = {"resnet": "ResNet-50", "gpt2": "distilgpt2"}
OWN_PROCESS = ("scoring", "following", "large", "memory", "loop", "sharded", "traffic")
STANDIN = Path(__file__).parents[1] / "support" / "standin" / "standin"
RESULT = Path(__file__).parents[1] / "fixtures" / "v1-result.h5"


def task(*words):
    command = [sys.executable, "-m", "tests.benchmarks.tasks", *words]
    print(" ".join(words), file=sys.stderr)
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def child_seconds(*words):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    subprocess.run([sys.executable, *words], capture_output=True)
    return spent() - before


def workload_round(name, devices, peers):
    plain = task("plain", name, devices)
    runs = {kind: task(kind, name, devices) for kind in ("compare", "light", "fault", "record", *peers)}
    labels = {
        "compare": "`compare`",
        "light": "`compare --light`",
        "fault": "`compare` with a fault, to its confirmed cause",
        "record": "`record` with its float64 check, over one pass",
        **{peer: f"{peer} ({'false alarm' if runs[peer]['alarm'] else 'quiet'})" for peer in peers},
    }
    figures = {}
    for kind, label in labels.items():
        share = plain["first_share"] if kind == "record" else 1
        figures[f"{label}, CPU time"] = runs[kind]["seconds"] / (plain["seconds"] * share)
        figures[f"{label}, wall time"] = runs[kind]["wall"] / (plain["wall"] * share)
    for kind in ("compare", *peers):
        figures[f"{labels[kind]}, peak memory"] = runs[kind]["memory"] / plain["memory"]
    figures["`--light`, bytes written over `compare`'s"] = (
        runs["light"]["written"] / runs["compare"]["written"]
    )
    return figures


def general_round(devices):
    metrics, scaling = task("metrics"), task("scaling", devices)
    torch = child_seconds("-c", "import torch")
    return {
        "Metrics of 50M float32 pairs, in memory copies": metrics["copies"],
        "The same, extra memory in MB": metrics["extra"],
        "`--help`, over `import torch`": child_seconds("-m", "divergence", "--help") / torch,
        "`report`, over `import torch`": child_seconds("-m", "divergence", "report", RESULT) / torch,
        "500 blocks of a Conv1d and a LayerNorm, over two plain passes": scaling["blocks"],
        "5,000 calls, over 500": scaling["layers"],
        "Ten times the batch": scaling["batch"],
    }


def generation_round(_):
    figures = task("generation")
    return {
        "`--generate 64` of SmolLM2, over two plain generations": figures["times"],
        "Its result file in MB": figures["size"],
    }


def medians(rounds):
    return {
        label: f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
        for label in rounds[0]
        for values in [[figures[label] for figures in rounds]]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join([*WORKLOADS, 'general', 'generation', *OWN_PROCESS])}"
    )
    parser.add_argument("--devices", default="cpu,cpu+onednn=off+sdpa=math", help="a healthy pair")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts = options.parts or [*WORKLOADS, "general", "generation", "traffic", "following", "scoring"]
    rounds = range(options.rounds)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, which would count as CPU time
    peers = ["hooks", *(["torchlens"] if importlib.util.find_spec("torchlens") else [])]
    for part in parts:
        if part in OWN_PROCESS:
            launcher = [STANDIN] if part == "traffic" else []
            subprocess.run([*launcher, sys.executable, "-m", f"tests.benchmarks.{part}"], check=True)
            continue
        figures = [
            {"general": general_round, "generation": generation_round}[part](options.devices)
            if part not in WORKLOADS
            else workload_round(part, options.devices, peers)
            for _ in rounds
        ]
        print(f"| {WORKLOADS.get(part, 'Measure')} | Median (range) |\n|---|---|")
        print(
            *(f"| {label} | {text} |" for label, text in medians(figures).items()),
            sep="\n",
            end="\n\n",
            flush=True,
        )


main()
