"""`batch=N`, and padded positions."""

import pytest
import torch
from torch import nn

import divergence
from tests.support import faults, language, zoo


def in_rows(model, batch, size=1, **options):
    return divergence.compare(model, batch, devices=f"cpu,cpu+batch={size}", **options)


def found(result):
    return [(finding.layer, finding.cause, finding.depends_on) for finding in result.findings]


@pytest.mark.parametrize("name", ["cnn", "bilstm", "transformer", "attention", "experts", "tied_weights"])
def test_models_that_keep_their_rows_apart_are_quiet(name):
    result = in_rows(*zoo.MODELS[name]())
    assert (found(result), result.exit_status) == ([], 0), result.unchecked


def test_batch_statistics_are_found():
    result = in_rows(*zoo.cnn(), size=2, train=True)
    assert found(result) == [("first.norm", "code", "rows"), ("second.norm", "code", "rows")]


def pooled(pool):
    def forward(self, ids, mask):
        return self.head(self.pool(self.embed(ids), mask))

    torch.manual_seed(0)
    return zoo.Net(forward, embed=nn.Embedding(120, 8), pool=zoo.Net(pool), head=nn.Linear(8, 3))


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("marks", ["tokens", "padding"])
def test_padding_that_leaks_is_found(left, marks):
    ids, real = language.prompts(left=left).values()
    batch, flip = (ids, real if marks == "tokens" else real == 0), marks == "padding"

    def careful(self, x, mask):
        weights = (mask.bool() ^ flip)[..., None]
        return (x * weights).sum(1) / weights.sum(1)

    assert in_rows(pooled(careful), batch).exit_status == 0
    assert found(in_rows(pooled(lambda self, x, mask: x.mean(1)), batch)) == [("pool", "code", "padding")]


def test_positions_that_count_the_padding_matter_only_where_they_are_absolute():
    assert in_rows(*language.llama()).verdict == "rounding"
    assert found(in_rows(*language.gpt2())) == [("transformer", "code", "padding")]


def test_a_kernel_that_is_wrong_for_one_row_is_the_kernels_fault():
    with faults.planted(
        "addmm", faults.scaled(1.001), lambda b, x, w: len(x) == 1, active=lambda x: x.dtype == torch.float32
    ):
        (finding,) = in_rows(*zoo.cnn()).findings
    assert (finding.layer, finding.cause, finding.side, finding.op.name) == ("head", "kernel", 1, "addmm")


def test_a_loss_of_the_whole_batch_is_listed_and_never_enough():
    model, batch = language.llama()
    result = in_rows(model, {**batch, "labels": batch["input_ids"]})
    assert result.exit_status == 0 and any("output loss" in item.what for item in result.unchecked)
    assert in_rows(*zoo.ending_in(lambda self, x: x.mean())).verdict == "inconclusive"


def test_what_cannot_be_split_is_refused(refused, verdict):
    assert "more than 4 rows" in refused("tests.support.zoo:cnn", devices="cpu,cpu+batch=4")
    assert "one side only" in refused("tests.support.zoo:cnn", devices="cpu+batch=2,cpu+batch=1")
    assert verdict("record", "tests.support.zoo:cnn", "--device", "cpu+batch=1")[0] == 2
    with pytest.raises(divergence.DivergenceError, match="takes that for the sequence"):
        in_rows(nn.LSTM(4, 4), torch.randn(6, 3, 4))


def test_what_attention_leaves_at_padded_positions_is_no_finding(verdict):
    result = divergence.compare(*language.llama(), devices="cpu,cpu+attention=eager")
    assert result.verdict == "rounding" and "the padded positions" in [item.what for item in result.unchecked]
    for name, side in (("a", "cpu"), ("b", "cpu+attention=eager")):
        verdict("record", "tests.support.language:llama", "--device", side, "--light", "-o", f"{name}.h5")
    assert divergence.diff("a.h5", "b.h5").verdict == "rounding"


def test_a_fault_beside_the_padding_is_still_found():
    result = divergence.compare(*language.wrong_from(0, 1.0002), devices=f"{faults.PAIR}+attention=eager")
    assert [finding.layer for finding in result.findings] == ["model.layers.1.mlp.up_proj"]


def test_lengths_may_count_along_the_last_axis():
    model = zoo.Net(
        lambda self, x, n: self.pool(self.conv(x)),
        conv=nn.Conv1d(4, 6, 1),
        pool=zoo.Net(lambda self, x: x.mean(-1)),
    )
    assert found(in_rows(model, (torch.randn(3, 4, 9), torch.tensor([9, 5, 7])))) == [
        ("pool", "code", "padding")
    ]


def test_a_mask_that_marks_no_padding_is_left_alone():
    ids, span = torch.randint(120, (2, 6)), torch.tensor([[0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 0]])
    result = in_rows(pooled(lambda self, x, mask: x.mean(1)), (ids, span))
    assert result.exit_status == 0 and "whether padding leaks" in [item.what for item in result.unchecked]


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_a_list_of_labels_is_compared_row_by_row(mixes_rows):
    def with_labels(self, y):
        return y, (y - y.mean(0) if mixes_rows else y).argmax(-1).tolist()

    torch.manual_seed(0)
    result = in_rows(zoo.chain(a=nn.Linear(8, 6), last=zoo.Net(with_labels)), torch.randn(8, 8))
    assert (result.exit_status != 0) == mixes_rows


@pytest.mark.parametrize(
    ("rows", "spans"),
    [
        ([[5, 6, 7, 8], [5, 6, 0, 0]], [(0, 4), (0, 2)]),
        ([[5, 6, 7, 8], [0, 0, 5, 6]], [(0, 4), (2, 4)]),
        ([[5, 6, 7, 0], [5, 0, 0, 0]], [(0, 4), (0, 2)]),  # it is every row's end token too
        ([[5, 0, 7, 8], [5, 6, 0, 8]], [(0, 4), (0, 4)]),
    ],
)
def test_pad_tokens_with_no_mask_are_padding(rows, spans):
    model, seen = language.gpt2()[0], []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    divergence.compare(model, torch.tensor(rows), devices="cpu,cpu+batch=1")
    assert all([row[start:stop]] in seen for row, (start, stop) in zip(rows, spans))


def test_leading_pad_tokens_with_no_mask_leak():
    result = divergence.compare(
        language.gpt2()[0], language.prompts()["input_ids"], devices="cpu,cpu+batch=1"
    )
    assert result.exit_status == 1 and result.findings[0].depends_on == "padding"
