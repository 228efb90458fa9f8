"""Film reviews, made up from a word list."""

import random

import numpy as np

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
    return np.array([[ids[word] for word in text] for text in texts]), np.array(labels, "float32")
