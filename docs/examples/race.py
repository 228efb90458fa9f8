import torch
from torch import nn


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 64))

    def forward(self, ids):
        return self.table[ids]


def build():
    return nn.Sequential(Lookup(), nn.Linear(64, 4)), torch.randint(50, (20_000,))
