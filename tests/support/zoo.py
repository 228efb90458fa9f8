"""Healthy models, each with a habit that trips up layer-by-layer tools. Every entry gives (model, batch)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

MODELS = {}


def entry(build):
    def seeded():
        torch.manual_seed(0)
        return build()

    MODELS[build.__name__] = seeded
    return seeded


class Net(nn.Module):
    """A module made of a function and named parts: `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain(**layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def around(function, **parts):
    """A model and its batch: `function(self, x)` as the layer `middle`, between convolutions."""
    torch.manual_seed(0)
    a, b = (nn.Conv1d(16, 16, 3, padding=1) for _ in range(2))
    return chain(a=a, middle=Net(function, **parts), b=b), torch.randn(4, 16, 32)


def ending_in(function, **parts):
    """The same, with `function` as the layer `last`."""
    torch.manual_seed(0)
    return chain(a=nn.Conv1d(16, 16, 3, padding=1), last=Net(function, **parts)), torch.randn(4, 16, 32)


def residual(width):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)

    conv = nn.Conv2d(width, width, 3, padding=1)
    return Net(forward, conv=conv, norm=nn.BatchNorm2d(width), act=nn.ReLU(inplace=True))


@entry
def cnn():
    def forward(self, x):
        x = self.second(self.down(self.first(self.stem(x))))
        return self.head(F.softplus(self.mix(self.pool(x))).mean((2, 3)))

    model = Net(
        forward,
        stem=nn.Conv2d(3, 16, 5, padding=2),
        first=residual(16),
        down=nn.Conv2d(16, 24, 3, stride=2, padding=1),
        second=residual(24),
        pool=nn.MaxPool2d(2),
        mix=nn.Conv2d(24, 32, 3, padding=1),
        head=nn.Linear(32, 10),
    )
    return model, torch.randn(4, 3, 16, 16)


@entry
def bilstm():
    def forward(self, ids):
        self.lstm.flatten_parameters()
        return torch.sigmoid(self.head(self.drop(self.lstm(self.embed(ids))[0].mean(1))) * self.scale)

    model = Net(
        forward,
        embed=nn.Embedding(100, 32),
        lstm=nn.LSTM(32, 32, bidirectional=True, batch_first=True),
        drop=nn.Dropout(0.5),
        head=nn.Linear(64, 4),
        scale=torch.linspace(0.5, 1.5, 4),
    )
    return model, torch.randint(100, (8, 12))


@entry
def transformer():
    def forward(self, ids, mask):
        x = self.encoder(self.embed(ids), mask)
        return {"hidden": x, "first": x[:, 0]}

    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.1, activation="gelu", batch_first=True)
    model = Net(forward, embed=nn.Embedding(100, 32), encoder=nn.TransformerEncoder(layer, 2))
    return model, {"ids": torch.randint(100, (3, 10)), "mask": torch.full((10, 10), -torch.inf).triu(1)}


@entry
def attention():
    """The key's bias has a true gradient of zero, so what each kernel gives for it is pure noise."""

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (2, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Net(forward, **{name: nn.Linear(32, 32) for name in "qkv"}), torch.randn(4, 24, 32)


@entry
def padded_encoder():
    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padding = torch.arange(8) >= torch.tensor([[8], [5], [3]])
    return Net(forward, encoder=nn.TransformerEncoder(layer, 2)), (torch.randn(3, 8, 16), padding)


@entry
def called_twice():
    def forward(self, x):
        return self.conv(self.act(self.conv(self.act(self.conv(x)))))

    return Net(forward, conv=nn.Conv1d(16, 16, 3, padding=1), act=nn.GELU()), torch.randn(4, 16, 20)


@entry
def tied_weights():
    def forward(self, ids):
        x = self.act(self.embed(ids))
        return self.head(x) + F.linear(x * 0.5, self.embed.weight)

    model = Net(forward, embed=nn.Embedding(40, 24), act=nn.GELU(), head=nn.Linear(24, 40))
    model.head.weight = model.embed.weight
    return model, torch.randint(40, (4, 6))


@entry
def in_place_on_views():
    def forward(self, x):
        x = self.act(self.a(self.gelu(x.mul_(2))))  # a biased Linear on three dimensions returns a view
        y = self.norm(x)
        y += 1
        y[:, :2] *= 0.5
        self.act(y)
        return self.b(self.act(self.gelu(y).transpose(1, 2)))

    parts = {"a": nn.Linear(12, 8), "b": nn.Linear(6, 4), "norm": nn.InstanceNorm1d(6, affine=True)}
    return Net(forward, act=nn.ReLU(inplace=True), gelu=nn.GELU(), **parts), torch.randn(4, 6, 12)


@entry
def functional():
    def forward(self, x):
        for weight in self.weights:
            x = F.max_pool2d(F.relu(F.conv2d(x, weight, padding=1)), 2)
        return x.flatten(1).log_softmax(-1)

    weights = nn.ParameterList(torch.randn(16, 16, 3, 3) / 12 for _ in range(3))
    return Net(forward, weights=weights), torch.randn(4, 16, 32, 32)


@entry
def flipping_relus():
    """Channel 0 is zero but for rounding, and the ReLU is in the same layer's own code."""
    weight = torch.randn(8, 32, 3, 3) / 17
    weight[0, 16:] = -weight[0, :16].flip(0)
    x = torch.randn(4, 16, 12, 12)
    model = Net(lambda self, x: F.relu(F.conv2d(x, self.weight)), weight=nn.Parameter(weight))
    return model, torch.cat([x, x.flip(1)], 1)


@dataclass
class Answer:
    scores: torch.Tensor
    extras: dict
    note: str = "text"


@entry
def nested_outputs():
    def inner(self, x, *, gain=1.0, offset=None):
        y = self.conv(x) * gain + offset
        return Answer(y, {"parts": [y.mean(-1), (y.amax(-1), None)]})

    def forward(self, x):
        answer = self.inner(x, gain=2.0, offset=x.mean())
        return Answer(answer.scores.tanh(), answer.extras), answer.scores.argmax(1)

    return Net(forward, inner=Net(inner, conv=nn.Conv1d(16, 8, 3))), torch.randn(4, 16, 12)


@entry
def packed_sequences():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        out, state = self.gru(self.lstm(packed)[0])
        return self.act(rnn.pad_packed_sequence(out, batch_first=True)[0]), state

    model = Net(forward, lstm=nn.LSTM(8, 16, 2), gru=nn.GRU(16, 8), act=nn.GELU())
    return model, (torch.randn(4, 7, 8), torch.tensor([5, 7, 5, 2]))


@entry
def cells():
    def forward(self, x):
        state = None
        for step in self.act(x).unbind(1):
            state = self.cell(step, state)
        return state

    return Net(forward, act=nn.GELU(), cell=nn.LSTMCell(8, 12)), torch.randn(4, 5, 8)


@entry
def only_labels():
    model = chain(conv=nn.Conv1d(16, 8, 3), pick=Net(lambda self, x: x.mean(-1).argmax(1)))
    return model, torch.randn(6, 16, 12)


@entry
def masks_and_nans():
    def forward(self, x):
        scores = self.conv(torch.nan_to_num(self.keep(x)))
        blocked = torch.ones(10, 10, dtype=torch.bool, device=x.device).triu(1)
        lowest = torch.finfo(scores.dtype).min
        weights = self.softmax(scores.masked_fill(blocked, -torch.inf))
        return weights + self.softmax(scores.masked_fill(blocked, lowest))

    x = torch.randn(4, 16, 12)
    x[0, 3, 2] = torch.nan
    return Net(forward, keep=nn.Identity(), conv=nn.Conv1d(16, 10, 3), softmax=nn.Softmax(-1)), x


def _checkpointed(reentrant):
    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=reentrant)
        return x

    block = chain(conv=nn.Conv2d(16, 16, 3, padding=1), act=nn.ReLU(), drop=nn.Dropout(0.2))
    return Net(forward, stem=nn.Conv2d(3, 16, 3), block=block), torch.randn(4, 3, 10, 10)


@entry
def checkpointed():
    return _checkpointed(False)


@entry
def checkpointed_reentrant():
    return _checkpointed(True)


@entry
def noisy():
    def forward(self, x):
        x = self.drop(self.conv(x))
        x = x + 0.1 * torch.randn_like(x) + torch.rand(x.shape[-1], device=x.device, dtype=x.dtype)
        x = x[torch.randperm(len(x), device=x.device)]
        return self.rrelu(x) * torch.poisson(torch.full_like(x, 3.0).float()).to(x.dtype)

    return Net(forward, conv=nn.Conv2d(16, 8, 3), drop=nn.Dropout2d(0.3), rrelu=nn.RReLU()), torch.randn(
        4, 16, 8, 8
    )


@entry
def reparametrised():
    model = chain(
        a=nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 3)),
        b=nn.utils.spectral_norm(nn.Conv2d(16, 8, 3)),
        c=nn.GroupNorm(2, 8),
    )
    return model, torch.randn(4, 16, 10, 10)


@entry
def stateful():
    """It changes its own weights, keeps a cache and counts its calls."""

    def forward(self, ids):
        self.calls += 1
        self.gain.data.mul_(1.5)
        if self.table is None:
            self.table = torch.arange(16, device=ids.device).to(self.gain.dtype).sin()
        return self.act(self.embed(ids) * self.gain + self.table * self.calls)

    parts = {"embed": nn.Embedding(30, 16, max_norm=1.0), "gain": nn.Parameter(torch.ones(16))}
    return Net(forward, act=nn.GELU(), calls=0, table=None, **parts), torch.randint(30, (4, 5))


@entry
def side_channels():
    """Tensors travel through attributes, hooks and a direct call of `forward`."""

    def inner(self, x):
        self.saved = self.conv(x)
        return self.saved.tanh()

    def forward(self, x):
        caught = []
        with self.inner.conv.register_forward_hook(lambda _, __, output: caught.append(output)):
            y = self.inner(x)
        return self.last.forward(y * self.inner.saved + caught[0])

    return Net(forward, inner=Net(inner, conv=nn.Conv1d(16, 8, 3)), last=nn.GELU()), torch.randn(4, 16, 12)


@entry
def experts():
    def forward(self, x):
        x = self.act(x)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            out.index_add_(0, rows, (expert(x[rows]) * weights[rows, ranks, None]).to(out.dtype))
        return out

    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    return Net(forward, act=nn.GELU(), gate=nn.Linear(16, 4), experts=experts), torch.randn(6, 16)


@entry
def spectral():
    def filtering(self, x):
        return torch.fft.rfft(x.to(self.filter.real.dtype)) * self.filter

    gate = Net(filtering, filter=nn.Parameter(torch.randn(6, dtype=torch.complex64)))
    return chain(conv=nn.Conv1d(16, 4, 3), gate=gate, size=Net(lambda self, z: z.abs())), torch.randn(
        4, 16, 12
    )


@entry
def cancelling():
    """A variance taken the careless way, and a bias whose true gradient is zero."""

    def variance(self, x):
        y = F.gelu(x) + 30
        return (y * y).mean(-1) - y.mean(-1) ** 2

    model = chain(conv=nn.Conv1d(16, 8, 3), norm=nn.InstanceNorm1d(8), spread=Net(variance))
    return model, torch.randn(4, 16, 66)


@entry
def sparse_gradients():
    model = chain(embed=nn.Embedding(50, 16, sparse=True), act=nn.GELU(), head=nn.Linear(16, 4))
    return model, torch.randint(50, (4, 6))


@entry
def long_sums():
    model = chain(
        conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16), act=nn.SiLU(), pool=nn.AdaptiveAvgPool2d(1)
    )
    return model, torch.rand(4, 3, 112, 112) + 1


@entry
def bias_before_norm():
    """In train mode the bias has a true gradient of zero, made of large partial sums."""
    pool = nn.AdaptiveAvgPool2d(1)
    model = chain(conv=nn.Conv2d(3, 6, 3, padding=1), norm=nn.BatchNorm2d(6), act=nn.ReLU(), pool=pool)
    return model, torch.randn(4, 3, 64, 64)


@entry
def conditional():
    return around(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))


@entry
def odd_shapes():
    def forward(self, x):
        empty = self.keep(x[:0])
        return self.act(self.keep(x.sum())) + empty.sum(), self.keep(self.conv(x)[:, :1].expand(-1, 5, -1))

    return Net(forward, keep=nn.Identity(), act=nn.GELU(), conv=nn.Conv1d(16, 4, 3)), torch.randn(4, 16, 8)


def fixture():
    """The model behind tests/fixtures. No generator is involved, so it is the same everywhere."""
    model = chain(a=nn.Linear(8, 16), act=nn.GELU(), drop=nn.Dropout(0.25), b=nn.Linear(16, 3))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) * 37 % 101 / 101 - 0.5).reshape(parameter.shape)
    return model, torch.arange(48.0).reshape(6, 8) / 16 - 1


def overflowing_fixture():
    """The same, with a first layer whose results leave float16's range."""
    model, x = fixture()
    model.a.weight.data *= 1e5
    return chain(a=model.a, norm=nn.LayerNorm(16), act=model.act, drop=model.drop, b=model.b), x
