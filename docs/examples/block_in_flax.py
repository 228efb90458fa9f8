"""A port of block.py to Flax. It saves the output of each of its layers in dump.npz."""

import sys

import flax.linen as nn
import numpy as np
from block import build
from flax.traverse_util import flatten_dict

is_exact = "--exact" in sys.argv


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64, name="up")(nn.LayerNorm(1e-5, name="norm")(x))
        x = nn.gelu(x, approximate=not is_exact)
        self.sow("intermediates", "gelu", x)
        return nn.Dense(32, name="down")(x)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Block(name="second")(Block(name="first")(x))


def weights_of(block):
    norm, up, _, down = ({name: w.numpy() for name, w in layer.state_dict().items()} for layer in block)
    return {
        "norm": {"scale": norm["weight"], "bias": norm["bias"]},
        "up": {"kernel": up["weight"].T, "bias": up["bias"]},
        "down": {"kernel": down["weight"].T, "bias": down["bias"]},
    }


reference, batch = build()
weights = {"first": weights_of(reference[0]), "second": weights_of(reference[1])}
_, state = Model().apply({"params": weights}, batch.numpy(), capture_intermediates=True)
tensors = flatten_dict(state["intermediates"], sep=".")
np.savez("dump.npz", **{name.removesuffix(".__call__"): values[0] for name, values in tensors.items()})
