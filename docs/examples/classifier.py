"""A review classifier: embedding, bidirectional LSTM, sigmoid."""

import torch
from reviews import vocabulary
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(vocabulary()), 16)
        self.lstm = nn.LSTM(16, 16, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, ids):
        return torch.sigmoid(self.head(self.lstm(self.embed(ids))[0].mean(1)))[:, 0]
