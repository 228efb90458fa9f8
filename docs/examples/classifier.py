"""A review classifier: embedding, bidirectional LSTM, sigmoid. The reviews are made up from a word list."""

import random

import torch
from torch import nn

GOOD = ["great", "superb", "moving", "funny", "clever", "warm"]
BAD = ["dull", "awful", "slow", "flat", "silly", "cold"]
FILLER = ["the", "film", "plot", "cast", "was", "and", "very", "a", "story", "its"]


def reviews(count, seed):
    generator = random.Random(seed)
    for number in range(count):
        label = number % 2
        words = generator.choices(FILLER, k=7) + generator.choices(GOOD if label else BAD, k=3)
        generator.shuffle(words)
        yield words, label


def vocabulary():
    words = {word for review, _ in reviews(512, seed=0) for word in review}
    return {word: number for number, word in enumerate(words)}


def encoded(count, seed):
    ids = vocabulary()
    texts, labels = zip(*reviews(count, seed))
    return torch.tensor([[ids[word] for word in text] for text in texts]), torch.tensor(labels).float()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(GOOD + BAD + FILLER), 16)
        self.lstm = nn.LSTM(16, 16, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, ids):
        return torch.sigmoid(self.head(self.lstm(self.embed(ids))[0].mean(1)))[:, 0]
