"""With no --input, an ordinary model gets a batch that it accepts."""

import copy

import pytest
import torch
from torch import nn

from divergence.errors import DivergenceError
from divergence.sides.torch import loaders
from divergence.spec import Source


class Wired(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleDict(layers)

    def forward(self, x):
        return self.run(self.layers, x)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, batch_first=True)

    def forward(self, ids, padding_mask):
        return self.encoder(self.embed(ids), src_key_padding_mask=padding_mask)


def flat(first, features):
    return nn.Sequential(first, nn.Flatten(), nn.Linear(features, 2))


def lenet(layers, x):
    return layers.fc(torch.max_pool2d(layers.conv(x), 2).view(-1, 392))


def positioned(layers, ids):
    return layers.words(ids) + layers.positions(torch.arange(ids.shape[1]))


MODELS = {
    "MLP": (lambda: nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3)), (4, 7)),
    "pooled CNN": (lambda: nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1)), (4, 3, 64, 64)),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6), (4, 6, 64, 64)),
    "MNIST": (lambda: flat(nn.Conv2d(1, 2, 5), 2 * 24 * 24), (4, 1, 28, 28)),
    "odd picture": (lambda: flat(nn.Conv2d(3, 1, 3), 75 * 75), (4, 3, 77, 77)),
    "view(-1, n)": (lambda: Wired(lenet, fc=nn.Linear(392, 2), conv=nn.Conv2d(1, 2, 5)), (4, 1, 32, 32)),
    "heartbeat": (lambda: flat(nn.Conv1d(1, 2, 5), 2 * 183), (4, 1, 187)),
    "long signal": (lambda: flat(nn.Conv1d(2, 1, 1), 3000), (4, 2, 3000)),
    "volume": (lambda: flat(nn.Conv3d(1, 1, 3), 10**3), (4, 1, 12, 12, 12)),
    "LSTM": (lambda: nn.LSTM(5, 3, batch_first=True), (4, 16, 5)),
    "fixed text length": (lambda: flat(nn.Embedding(50, 3), 3 * 20), (4, 20)),
    "positions first": (
        lambda: Wired(positioned, positions=nn.Embedding(512, 4), words=nn.Embedding(65, 4)),
        (4, 16),
    ),
    "mask": (Masked, (4, 16)),
    "source and target": (lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True), (4, 16, 8)),
    "float64": (lambda: nn.Linear(3, 2).double(), (4, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_inferred_batch_runs(name):
    build, shape = MODELS[name]
    model = build()
    subject = loaders.from_objects(model)
    assert subject.batch[0][0].shape == shape
    assert subject.batch_description.startswith("x".join(map(str, shape)))
    model(*subject.batch[0])


def test_probing_leaves_a_live_model_and_the_generators_alone():
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Flatten(), nn.BatchNorm1d(32), nn.Dropout())
    model[3].eval()
    before, held, generator = (
        copy.deepcopy(model.state_dict()),
        list(model.parameters()),
        torch.get_rng_state(),
    )
    loaders.from_objects(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(held, model.parameters()))
    assert [layer.training for layer in model] == [True, True, True, False]
    assert torch.equal(generator, torch.get_rng_state())


def test_a_shape_gives_ids_to_an_embedding_and_the_same_ones_each_time(here):
    torch.save(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "model.pt")
    first, second = (loaders.load(Source("model.pt", shape=(8, 30))).batch[0][0] for _ in range(2))
    assert first.shape == (8, 30) and set(first.flatten().tolist()) == set(range(9))
    assert torch.equal(first, second)


@pytest.mark.parametrize("model", [nn.ReLU(), nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 2))])
def test_what_cannot_be_inferred_asks_for_a_shape_unless_a_trace_has_it(model):
    with pytest.raises(DivergenceError, match="--shape"):
        loaders.from_objects(model)
    assert loaders.from_objects(model, need_batch=False).batch is None


def test_lazy_layers_are_initialised_on_a_copy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    a, b = (loaders.from_objects(model, torch.randn(4, 6)) for _ in range(2))
    assert a.cells["0.weight"].get().shape == (3, 6) and model[0].has_uninitialized_params()
    assert torch.equal(a.model[0].weight, b.model[0].weight) and a.model[1].num_batches_tracked == 0


BROKEN = """
from torch import nn

class Reads(nn.Module):
    def forward(self, x):
        return open("absent.txt")

class Unfinished(nn.Module):
    pass

reads, unfinished = (nn.Sequential(nn.Linear(4, 4), kind()) for kind in (Reads, Unfinished))
reads_at_one_size = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(28 * 28, 2), Reads())
"""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reads", "broken.py:6: FileNotFoundError"),
        ("reads_at_one_size", "absent.txt"),
        ("unfinished", '[Unfinished] is missing the required "forward"'),
        ("Unfinished", "has no forward method"),
    ],
)
def test_no_batch_is_asked_for_where_none_would_help(here, refused, name, words):
    (here / "broken.py").write_text(BROKEN)
    message = refused(f"broken.py:{name}")
    assert words in message and "--shape" not in message and "--input" not in message
