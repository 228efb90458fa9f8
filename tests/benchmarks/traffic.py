"""Bytes that `compare` copies to and from a device. It runs on the stand-in for CUDA, which is no GPU."""

import tempfile
from pathlib import Path

import standin
import torch
from torch import nn

import divergence

CASES = (("cpu,cuda", False), ("cpu,cuda+tf32=off", False), ("cuda,cuda+autocast=bfloat16", True))


class Block(nn.Module):
    def __init__(self, given, width):
        super().__init__()
        stride = width // given
        self.first = nn.Sequential(nn.Conv2d(given, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width))
        self.shortcut = nn.Conv2d(given, width, 1, stride, bias=False) if stride > 1 else None
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


def resnet20():
    torch.manual_seed(0)
    widths = [16] * 4 + [32] * 3 + [64] * 3
    stem = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval(), torch.randn(32, 3, 32, 32)


def activation_bytes():
    """Of the outputs of the layers that have no layers inside."""
    (model, x), sizes = resnet20(), []
    for layer in model.modules():
        if not list(layer.children()):
            layer.register_forward_hook(lambda _, __, output: sizes.append(output.nbytes))
    model(x)
    return sum(sizes)


def main():
    activations = activation_bytes()
    print("| ResNet-20, over its activations | Verdict | To the host | To the device |\n|---|---|---|---|")
    for devices, light in CASES:
        with tempfile.TemporaryDirectory() as folder:
            before = standin.counts()
            result = divergence.compare(
                *resnet20(), devices=devices, output=Path(folder, "r.h5"), light=light
            )
        moved = [(standin.counts()[way] - before[way]) / activations for way in ("to_host", "to_device")]
        causes = ", ".join(finding.cause for finding in result.findings) or result.verdict
        print(f"| `{devices}{' --light' * light}` | {causes} | {moved[0]:.2f} | {moved[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
