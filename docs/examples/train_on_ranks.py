"""Trains alone or under torchrun. It sums the ranks' gradients where it should average them."""

import os

import torch
import torch.distributed as dist
from torch import nn

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    x, labels = torch.randn(8, 16).chunk(ranks)[rank], torch.randint(4, (8,)).chunk(ranks)[rank]
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    if ranks > 1:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    optimizer.step()

if ranks > 1:
    dist.destroy_process_group()
