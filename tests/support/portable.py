"""Small models whose weights are the same on every machine and torch, for traces that are kept."""

import numpy as np
import torch
from torch import nn

from tests.support import zoo


def _filled(model, *shape):
    random = np.random.default_rng(0)
    for parameter in model.parameters():
        values = random.uniform(-1, 1, parameter.shape) / parameter[0].numel() ** 0.5
        parameter.data = torch.from_numpy(values).float()
    return model, torch.from_numpy(random.uniform(-2, 2, shape)).float()


def cnn():
    layers = {
        "a": nn.Conv2d(16, 16, 3),
        "norm": nn.BatchNorm2d(16),
        "act": nn.ReLU(),
        "b": nn.Conv2d(16, 16, 3),
    }
    return _filled(zoo.chain(**layers, flat=nn.Flatten(), head=nn.Linear(576, 4)), 4, 16, 10, 10)


def bilstm():
    lstm = nn.LSTM(16, 32, batch_first=True, bidirectional=True)
    model = zoo.Net(lambda self, x: self.head(self.lstm(x)[0][:, -1]), lstm=lstm, head=nn.Linear(64, 2))
    return _filled(model, 4, 12, 16)


def encoder():
    return _filled(nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True), 4, 12, 32)


MODELS = {"cnn": cnn, "bilstm": bilstm, "encoder": encoder}
