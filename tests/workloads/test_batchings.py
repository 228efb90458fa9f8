"""Two scripts that give one model the same rows in batches of other sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence


@pytest.fixture
def diffed(here):
    """Records a script with two sets of options, and compares the traces."""

    def run(script, first, second, **both):
        for name, options in (("a.h5", first), ("b.h5", second)):
            torch.manual_seed(0)
            with divergence.record(name):
                script(**both, **options)
        return divergence.diff("a.h5", "b.h5")

    return run


def stack(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(6, 16), middle(), nn.Linear(16, 3))


@torch.no_grad()
def inference(size, rows=200, change=None, weights=1.0, middle=nn.Tanh):
    model, x = stack(middle).eval(), torch.randn(200, 6)[:rows]
    model[2].weight *= weights
    if change:
        change(x)
    for batch in x.split(size):
        model(batch)


@pytest.mark.parametrize("sizes", [(8, 2), (1, 50), (7, 12), (200, 33)])
def test_the_same_rows_in_other_batches_agree(diffed, sizes):
    result = diffed(inference, *({"size": size} for size in sizes))
    assert result.exit_status == 0 and f"Side 0 runs {sizes[0]} rows at a time" in " ".join(result.notes)


@pytest.mark.parametrize(
    "change", [lambda x: x[150].add_(0.1), lambda x: x[150:152].copy_(x[150:152].flip(0))]
)
def test_a_late_row_that_differs_or_has_moved_is_other_data(diffed, change):
    (found,) = diffed(inference, {"size": 8}, {"size": 2, "change": change}).findings
    assert found.cause == "inputs"


def test_rows_that_only_one_side_has_are_no_agreement(diffed):
    assert diffed(inference, {"size": 8}, {"size": 3, "rows": 198}).verdict == "inconclusive"


def test_other_weights_are_named(diffed):
    (found,) = diffed(inference, {"size": 8}, {"size": 2, "weights": 1.001}).findings
    assert (found.layer, found.cause) == ("2", "weights")


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_layer_that_mixes_rows_is_named(diffed):
    found = diffed(inference, {"size": 8}, {"size": 2}, middle=Centred).findings[0]
    assert found.layer == "1" and "other rows" in found.detail


def training(parts, divides="loss", middle=nn.Tanh, clears=False, validates=16, steps=12, clip=None):
    model, x, y = stack(middle), torch.randn(steps, 8, 6), torch.randint(3, (steps, 8))
    optimizer, held_out = torch.optim.Adam(model.parameters(), 0.01), torch.randn(32, 6)
    for step in range(steps):
        if step % 5 == 0:
            with torch.no_grad():
                for rows in held_out.split(validates):
                    model.eval()(rows)
        optimizer.zero_grad()
        for rows, targets in zip(x[step].tensor_split(parts), y[step].tensor_split(parts)):
            if clears:
                optimizer.zero_grad()
            (F.cross_entropy(model.train()(rows), targets) / (parts if divides == "loss" else 1)).backward()
        for weight in model.parameters() if divides == "gradients" else ():
            weight.grad /= parts
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


@pytest.mark.parametrize(
    "second",
    [
        {"parts": 4},
        {"parts": 4, "divides": "gradients"},
        {"parts": 1, "validates": 5},
        {"parts": 8, "validates": 32},
    ],
)
@pytest.mark.parametrize("middle", [nn.Tanh, nn.ReLU])
def test_sound_accumulation_and_other_validation_batches_agree(diffed, second, middle):
    assert diffed(training, {"parts": 1}, second, middle=middle, steps=40).exit_status == 0


@pytest.mark.parametrize("clip", [None, 0.01])
def test_a_loss_that_is_not_divided_is_said_to_be_four_times_too_large(diffed, clip):
    (found,) = diffed(training, {"parts": 1}, {"parts": 4, "divides": None}, clip=clip).findings
    assert (found.cause, found.step) == ("code", 0) and "side 1's loss is 4 times too large" in found.detail


def test_batches_of_unequal_size_that_are_weighted_alike_are_found(diffed):
    (found,) = diffed(training, {"parts": 1}, {"parts": 3}).findings
    assert (found.reason, found.step) == ("accumulation", 0) and "weighted" in found.detail


def test_gradients_that_are_cleared_between_the_batches_are_found(diffed):
    (found,) = diffed(training, {"parts": 1}, {"parts": 4, "clears": True}).findings
    assert (found.reason, found.phase) == ("accumulation", "optimizer")


def test_a_batch_norm_is_named_as_why_accumulation_differs(diffed):
    (found,) = diffed(training, {"parts": 1}, {"parts": 2}, middle=lambda: nn.BatchNorm1d(16)).findings
    assert (found.layer, found.depends_on) == ("1", "rows")


class Pooled(nn.Module):
    def __init__(self, leaks):
        super().__init__()
        self.embed, self.mix, self.leaks = nn.Embedding(50, 8), nn.Linear(8, 8), leaks

    def forward(self, input_ids, attention_mask):
        tokens = self.mix(self.embed(input_ids))
        weights = torch.ones_like(attention_mask) if self.leaks else attention_mask
        return tokens, (tokens * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


@torch.no_grad()
def padded(size, side, leaks=False):
    model, lengths = Pooled(leaks), [3, 5, 9, 4, 8, 2, 7, 7] * 6
    texts = [torch.randint(1, 50, (length,)) for length in lengths]
    for start in range(0, len(texts), size):
        ids = nn.utils.rnn.pad_sequence(texts[start : start + size], True, padding_side=side)
        model(ids, attention_mask=(ids > 0).long())


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_batch_may_be_padded_to_its_own_longest_row(diffed, side):
    assert diffed(padded, {"size": 8}, {"size": 2}, side=side).exit_status == 0
    assert diffed(padded, {"size": 8}, {"size": 2}, side=side, leaks=True).findings[0].cause == "code"


@torch.no_grad()
def two_models(size):
    encoder, head = stack(), nn.Linear(3, 2)
    for batch in torch.randn(40, 6).split(size):
        head(encoder(batch).softmax(-1))


def test_the_rows_of_each_model_are_joined(diffed):
    assert diffed(two_models, {"size": 8}, {"size": 3}).exit_status == 0
