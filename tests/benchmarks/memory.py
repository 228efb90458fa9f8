"""Private memory on Linux for a bfloat16 Llama against float32. Its arguments are sizes: 1.1B, 7B."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SIZES = {
    "1.1B": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 22,
        "num_key_value_heads": 4,
    },
    "7B": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
}


def save_llama(name, folder):
    """One shard for each tensor, so that it is never in memory whole. Gives the bytes of its weights."""
    config = transformers.LlamaConfig(**SIZES[name], architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {
            key: value.shape for key, value in transformers.LlamaForCausalLM(config).state_dict().items()
        }
    torch.manual_seed(0)
    numbers, files = (torch.randn(1 << 24) / 50).bfloat16(), {}
    for number, (key, shape) in enumerate(shapes.items()):
        values = numbers.roll(7919 * number).repeat(-(-shape.numel() // len(numbers)))[: shape.numel()]
        files[key] = f"model-{number:05}.safetensors"
        save_file({key: values.view(shape) + (len(shape) == 1)}, folder / files[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return 2 * sum(shape.numel() for shape in shapes.values())


def private_bytes(process):
    """Of a process and its descendants: what the system cannot drop and read again from a file."""
    try:
        own = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    except OSError:
        return 0
    return (1024 * int(own[1]) if own else 0) + sum(map(private_bytes, children))


def main(names):
    print("| Llama | Weights | Peak private memory | Over the weights | Verdict |\n|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            size, report = save_llama(name, Path(folder, "llama")), Path(folder, "report.json")
            words = "compare llama --shape 1,16 --devices cpu,cpu+dtype=float32 --no-backward"
            command = [sys.executable, "-m", "divergence", *words.split(), "--json", report]
            process, peak = subprocess.Popen(command, cwd=folder, stdout=sys.stderr), 0
            while process.poll() is None:
                peak = max(peak, private_bytes(process.pid))
                time.sleep(0.01)
            verdict = json.loads(report.read_text())["verdict"]
            cells = " | ".join(f"{amount / 2**30:.2f} GiB" for amount in (size, peak))
            print(f"| {name} | {cells} | {peak / size:.2f} | {verdict} |")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SIZES))
