"""Healthy Keras models with awkward habits. Every entry gives (model, batch), the same on each back end.

`python -m tests.support.keras_zoo FOLDER SIDE NAME...` records them there, on the configured back end.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers as L
from keras import ops

from divergence import commands
from divergence.sides.subjects import Live
from divergence.spec import Job, SideSpec

MODELS = {}


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype("float32")


def ids(rows, length, words):
    batch = np.random.RandomState(0).randint(1, words, (rows, length)).astype("int32")
    batch[: rows // 2, length * 2 // 3 :] = 0
    return batch


def entry(build):
    def with_weights():
        keras.utils.clear_session()
        model, batch = build()
        model(batch)
        for number, weight in enumerate(w for w in model.weights if "float" in w.dtype):
            values = normal(*weight.shape or (1,), seed=number + 10).reshape(weight.shape)
            fan_in = np.prod(weight.shape[:-1]) if weight.ndim > 1 and weight.name != "embeddings" else 4
            weight.assign(
                1 + values**2 / 4 if weight.name in ("gamma", "moving_variance") else values / fan_in**0.5
            )
        return model, batch

    MODELS[build.__name__] = with_weights
    return with_weights


@entry
def bilstm():
    return keras.Sequential([
        keras.Input((12,), dtype="int32"),
        L.Embedding(50, 16, mask_zero=True, name="embed"),
        L.Bidirectional(L.LSTM(16, dropout=0.2), name="bilstm"),
        L.Dropout(0.5, name="drop"),
        L.Dense(4, activation="sigmoid", name="head"),
    ]), ids(8, 12, 50)  # fmt: skip


@entry
def cnn():
    picture = keras.Input((16, 16, 3))
    x = L.Conv2D(8, 3, padding="same", name="stem")(picture)
    y = L.ReLU(name="act")(L.BatchNormalization(name="norm")(L.Conv2D(8, 3, padding="same", name="conv")(x)))
    x = L.MaxPooling2D(name="pool")(L.SpatialDropout2D(0.2, name="drop")(ops.tanh(x) + y))
    x = L.GlobalAveragePooling2D(name="mean")(L.DepthwiseConv2D(3, activation="relu", name="depthwise")(x))
    return keras.Model(picture, L.Dense(5, activation="softmax", name="head")(x)), normal(4, 16, 16, 3)


class Block(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = L.MultiHeadAttention(2, 8, dropout=0.1, name="attention")
        self.norm, self.dense = (
            L.LayerNormalization(name="norm"),
            L.Dense(16, activation="gelu", name="dense"),
        )
        self.supports_masking = True

    def call(self, x):
        x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        return x + self.dense(x)


class Transformer(keras.Model):
    """Its head reads the embedding's weights."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.blocks = L.Embedding(30, 16, name="embed"), [Block(name=f"block{n}") for n in "01"]

    def call(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return {"logits": ops.matmul(x, ops.transpose(self.embed.embeddings)), "first": x[:, 0]}


@entry
def transformer():
    return Transformer(), ids(4, 9, 30)


@entry
def two_towers():
    """One nested model, with a batch norm in it, is called twice."""
    tower = keras.Sequential([L.Dense(8, name="dense"), L.BatchNormalization(name="norm")], name="tower")
    left, right = keras.Input((6,), name="left"), keras.Input((6,), name="right")
    a, b = tower(left), tower(right)
    model = keras.Model({"left": left, "right": right}, [L.Dot(1, normalize=True, name="dot")([a, b]), a])
    return model, {"left": normal(5, 6), "right": normal(5, 6, seed=1)}


class Sample(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator()

    def call(self, x, training=False):
        self.add_loss(ops.mean(x * x))
        return keras.random.normal(ops.shape(x), x, 0.3, x.dtype, self.seeds) if training else x


@entry
def noisy():
    return keras.Sequential([
        keras.Input((7, 6)),
        L.GaussianNoise(0.1, name="noise"),
        L.GRU(8, return_sequences=True, recurrent_dropout=0.2, name="gru"),
        L.TimeDistributed(L.Dense(5), name="each"),
        Sample(name="sample"),
        L.Flatten(name="flat"),
        L.SpectralNormalization(L.Dense(3), name="spectral"),
    ]), normal(4, 7, 6)  # fmt: skip


class Spread(L.Layer):
    """A variance taken the careless way. Nothing at its boundaries shows how much that loses."""

    def call(self, x):
        y = ops.tanh(x) + 12
        return ops.mean(y * y, -1) - ops.mean(y, -1) ** 2


@entry
def cancelling():
    parts = [keras.Input((5, 40)), L.Dense(64, name="dense"), Spread(name="spread")]
    return keras.Sequential(parts), normal(6, 5, 40)


@entry
def frozen_base():
    base = keras.Sequential([L.Conv1D(8, 3, name="conv"), L.BatchNormalization(name="norm")], name="base")
    base.trainable = False
    pick = L.Lambda(lambda x: ops.max(x, 1), name="pick")
    return keras.Sequential([keras.Input((10, 4)), base, pick, L.Dense(2, name="head")]), normal(4, 10, 4)


@entry
def regularised():
    parts = [L.Dense(4, activity_regularizer="l2", name="dense"), L.Dense(2, name="head")]
    return keras.Sequential([keras.Input((3,)), *parts]), normal(4, 3)


class Prior(L.Layer):
    def call(self, mean, log_variance):
        self.add_loss(ops.mean(mean * mean + ops.exp(log_variance) - log_variance - 1) / 2)
        return mean


class Autoencoder(keras.Model):
    """Only a loss reads `spread`, one layer adds a loss twice, and the model returns the sum of them all."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mean, self.spread = L.Dense(6, activity_regularizer="l2", name="mean"), L.Dense(6, name="spread")
        self.prior = Prior(name="prior")

    def call(self, x):
        y = self.mean(self.prior(self.mean(x), self.spread(x)))
        self.add_loss(ops.mean((y - x) ** 2))
        return {"picture": y, "total": sum(self.losses)}


@entry
def autoencoder():
    return Autoencoder(), normal(8, 6)


def record(model, mode, side, path):
    """`model` is a name, or a model with its batch."""
    live = Live(*(MODELS[model]() if isinstance(model, str) else model))
    return commands.record_side(
        commands.Request(path), live, Job(mode == "train"), SideSpec.parse(side), False, 0
    )


if __name__ == "__main__":
    for name in sys.argv[3:]:
        for mode in ("eval", "train"):
            result = record(name, mode, sys.argv[2], Path(sys.argv[1], f"{name}-{mode}.h5"))
            assert not result.findings, (name, mode, result.findings)
