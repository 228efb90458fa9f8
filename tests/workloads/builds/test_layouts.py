"""Two models whose tensors are in other layouts, or of which one has a layer more."""

import pytest
import torch
from torch import nn

import divergence
from tests.support.zoo import Net


def channels_first():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.Flatten(), nn.Linear(6 * 6 * 5, 5)
    return nn.Sequential(*layers), torch.randn(2, 3, 10, 9)


def channels_last(flattens_wrongly=False):
    def in_last(conv):
        return Net(
            lambda self, x: self.conv(x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1), conv=conv
        )

    first = channels_first()[0]
    flatten = Net(lambda _, x: (x if flattens_wrongly else x.permute(0, 3, 1, 2)).flatten(1))
    return nn.Sequential(in_last(first[0]), nn.ReLU(), in_last(first[2]), flatten, first[4])


def test_channels_last_is_a_partner_the_batch_included():
    result = divergence.compare(*channels_first(), other=channels_last())
    assert result.exit_status == 0 and any("was given the batch" in note for note in result.notes)


def test_a_wrong_flatten_is_placed():
    (found,) = divergence.compare(*channels_first(), other=channels_last(flattens_wrongly=True)).findings
    assert found.layer == "3" and "another order" in found.detail


def recurrent(batch_first, scale=1.0):
    torch.manual_seed(0)
    parts = {"rnn": nn.GRU(6, 8, batch_first=batch_first), "head": nn.Linear(8, 3)}
    return Net(lambda self, x: self.head(self.rnn(x)[0] * scale), **parts)


def test_time_first_is_a_partner_of_batch_first():
    x = torch.randn(4, 7, 6)
    assert divergence.compare(recurrent(True), x, other=recurrent(False)).exit_status == 0
    assert divergence.compare(recurrent(True), x, other=recurrent(False, 1.01)).exit_status == 1


@pytest.mark.parametrize("side", [0, 1])
def test_a_layer_that_only_one_model_has_is_named(side):
    torch.manual_seed(0)
    stem, head, x = nn.Linear(6, 8), nn.Linear(8, 3), torch.randn(4, 6)
    plain = nn.Sequential(stem, nn.GELU(), head)
    longer = nn.Sequential(nn.Sequential(stem, nn.GELU()), nn.LayerNorm(8, elementwise_affine=False), head)
    first, second = (plain, longer) if side else (longer, plain)
    (found,) = divergence.compare(first, x, other=second, backward=False).findings
    assert found.reason == "lone_layer" and (found.counterpart if side else found.layer) == "1"


def test_the_passes_that_a_fault_in_every_block_takes_do_not_grow_with_the_blocks():
    def residual(self, x):
        return x + self.act(self.mix(x)) / 4

    def passes(count):
        def stack(activation):
            torch.manual_seed(0)
            blocks = (Net(residual, mix=nn.Linear(8, 8), act=activation()) for _ in range(count))
            return nn.Sequential(*blocks)

        port, runs = stack(nn.SiLU), []
        port.register_forward_pre_hook(lambda *_: runs.append(1))
        result = divergence.compare(stack(nn.GELU), torch.randn(4, 8), other=port, backward=False)
        assert {found.layer for found in result.findings} == {f"{n}.act" for n in range(count)}
        return len(runs)

    assert passes(30) <= passes(6) + 2
