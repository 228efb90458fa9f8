"""`compare MODEL OTHER`: ports, merged adapters, saved graphs and checkpoints."""

import copy

import pytest
import torch
from torch import nn

import divergence
from tests.support import builds, zoo
from tests.support.faults import GradientTimes

MODELS = "tests.support.builds"


def found(result):
    return [(finding.layer, finding.phase, finding.cause) for finding in result.findings]


def wrapped(model):
    return zoo.Net(lambda self, *args, **kwargs: self.inner(*args, **kwargs), inner=model)


def test_a_correct_port_is_rounding_and_its_pairing_is_shown():
    result = divergence.compare(*builds.encoder(), other=builds.port()[0])
    assert result.verdict == "rounding", result.unchecked
    assert ("blocks.2.norm", "layers.2.ln", "by values") in [
        (p.layer, p.other, p.how) for p in result.pairing
    ]


@pytest.mark.parametrize("wrong", [(1,), (0, 1, 2)])
def test_each_mistake_in_a_port_is_placed(wrong):
    result = divergence.compare(*builds.encoder(), other=builds.port(wrong, gelu="tanh")[0])
    assert found(result) == [(f"blocks.{number}.act", "forward", "code") for number in wrong]


def test_a_port_that_detaches_is_found_going_backward():
    result = divergence.compare(*builds.encoder(), other=builds.port((1,), detaches=True)[0])
    assert [(f.layer[:8], f.phase) for f in result.findings] == [("blocks.1", "backward")]


@pytest.mark.parametrize("wrong", [(), ("blocks.1.v",), ("blocks.2.q", "blocks.2.v")])
def test_a_merged_adapter(wrong):
    result = divergence.compare(
        *builds.with_adapters(), other=wrapped(builds.merged(dict.fromkeys(wrong, 2)))
    )
    assert ([finding.layer for finding in result.findings], result.exit_status) == (list(wrong), bool(wrong))


@pytest.mark.parametrize("name", ["cnn", "transformer", "experts", "long_sums", "noisy", "nested_outputs"])
@pytest.mark.parametrize("side", ["cpu+onednn=off+sdpa=math", "cpu+autocast=bfloat16"])
def test_awkward_models_agree_with_themselves_in_a_wrapper(name, side):
    model, batch = zoo.MODELS[name]()
    result = divergence.compare(model, batch, other=wrapped(zoo.MODELS[name]()[0]), devices=f"cpu,{side}")
    assert (found(result), result.exit_status) == ([], 0), result.unchecked


def test_draws_that_cannot_be_shared_give_no_verdict():
    model, x = zoo.ending_in(lambda self, x: x + torch.randn_like(x))
    other = zoo.ending_in(lambda self, x: x + torch.randn(2, *x.shape)[1])[0]
    assert divergence.compare(model, x, other=other).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_in_another_dtype_is_rounding_until_a_weight_is_wrong(dtype):
    model, x = builds.encoder()
    assert divergence.compare(model, x, other=copy.deepcopy(model).to(dtype)).verdict == "rounding"
    wrong = builds.changed(model, blocks__1__up=1.3).to(dtype)
    assert found(divergence.compare(model, x, other=wrong)) == [("blocks.1.up", "setup", "weights")]


def test_other_argument_names_are_filled_in_order():
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = zoo.transformer()[0]

        def forward(self, tokens, bias):
            return tuple(self.inner(tokens, bias).values())

    result = divergence.compare(*zoo.transformer(), other=Renamed())
    assert result.exit_status == 0 and any("ids, mask in that order" in note for note in result.notes)


@pytest.mark.parametrize("form", ["trace", "frozen", "export", "folded"])
def test_a_saved_graph_agrees_with_its_source(form):
    model, x = zoo.cnn()
    other = copy.deepcopy(model).eval()
    if form == "folded":
        other.first.conv = nn.utils.fuse_conv_bn_eval(other.first.conv, other.first.norm)
        other.first.norm = nn.Identity()
    elif form == "export":
        other = torch.export.export(other, (x,))
    else:
        other = torch.jit.trace(other, x)
        other = torch.jit.freeze(other) if form == "frozen" else other
    result = divergence.compare(model, x, other=other)
    assert (found(result), result.exit_status) == ([], 0), result.unchecked


def test_two_checkpoints_are_ranked_by_their_effect(here, verdict):
    (model, x), factors = builds.encoder(), {"stem": 1.01, "blocks__0__k": 1.2, "blocks__2__down": 1.5}
    torch.save(model.state_dict(), "a.pt")
    torch.save(builds.changed(model, **factors).state_dict(), "b.pt")
    status, report = verdict("compare", "a.pt", "b.pt", "--model", f"{MODELS}:encoder")
    with torch.no_grad():
        effects = {
            name.replace("__", "."): float(
                (builds.changed(model, **{name: factor})(x) - model(x)).norm() / model(x).norm()
            )
            for name, factor in factors.items()
        }
    assert status == 1 and {(f["layer"], f["cause"]) for f in report["findings"]} == {
        (n, "weights") for n in effects
    }
    assert [each["layer"] for each in report["ranking"]] == sorted(effects, key=effects.get, reverse=True)
    assert {each["layer"]: each["effect"] for each in report["ranking"]} == pytest.approx(effects, rel=0.01)


def test_the_second_model_has_its_own_options_and_can_be_paired_by_hand(verdict, refused):
    words = f"{MODELS}:encoder", f"{MODELS}:port"
    status, report = verdict("compare", *words, "--other-arg", "wrong=(2,)", "--other-arg", "gelu=tanh")
    assert (status, report["findings"][0]["layer"]) == (1, "blocks.2.act")
    status, report = verdict("compare", *words, "--pair", "blocks.0.down=layers.0.w2")
    pairs = [(pair["layer"], pair["other"], pair["how"]) for pair in report["pairing"]]
    assert status == 0 and ("blocks.0.down", "layers.0.w2", "as asked") in pairs
    assert "no layer 'nothing'" in refused(*words, "--pair", "nothing=first")
    assert "Drop --steps" in refused(*words, "--steps", "2")


@pytest.mark.parametrize("wrong", [(), (1,)])
def test_traces_of_two_models(wrong, verdict):
    arguments = "--arg", f"wrong={wrong}", "--arg", "scale=1"
    verdict("record", f"{MODELS}:encoder", "-o", "a.h5")
    verdict("record", f"{MODELS}:port", *arguments, "-o", "b.h5")
    for words in (["diff", "a.h5", "b.h5"], ["compare", f"{MODELS}:port", *arguments, "--against", "a.h5"]):
        status, report = verdict(*words)
        assert (status, [f["layer"][:8] for f in report["findings"]]) == (
            len(wrong),
            ["blocks.1"] * len(wrong),
        )


def test_unrelated_models_never_agree():
    model, x = builds.encoder()
    for other in (nn.Linear(8, 5), nn.Linear(8, 7), nn.Flatten()):
        assert divergence.compare(model, x, other=other).exit_status != 0


def test_an_output_of_another_shape_is_a_finding():
    model, x = zoo.ending_in(lambda self, x: (x, x.argmax(1)))
    other = zoo.ending_in(lambda self, x: (x, x.argmax(2)))[0]
    assert found(divergence.compare(model, x, other=other)) == [("last", "forward", "code")]


def test_weights_that_get_no_gradient_in_the_port_are_found():
    model, ids = zoo.bilstm()
    other = zoo.bilstm()[0]
    other.embed.register_forward_hook(lambda layer, given, result: result.detach())
    assert found(divergence.compare(model, ids, other=other)) == [("embed", "backward", "code")]


def test_checkpoints_that_differ_where_the_batch_does_not_reach():
    model, other = zoo.bilstm()[0], zoo.bilstm()[0]
    other.embed.weight.data[50:] = 0
    assert found(divergence.compare(model, torch.randint(50, (4, 6)), other=other)) == [
        ("embed", "setup", "weights")
    ]


def test_a_step_that_only_the_port_takes_is_not_blamed_on_the_next_layer():
    model, x = builds.encoder()
    other = zoo.Net(lambda self, x: self.inner(x / 255), inner=model)
    assert found(divergence.compare(model, x, other=other)) == [("", "forward", "code")]


def test_keywords_become_positions_in_the_order_of_the_signature():
    class First(nn.Linear):
        def forward(self, left, right):
            return super().forward(left) - right

    model, batch = First(4, 4), {"right": torch.randn(2, 4), "left": torch.randn(2, 4)}
    other = zoo.Net(lambda self, a, b: self.inner(a, b), inner=model)
    assert divergence.compare(model, batch, other=other, backward=False).verdict == "identical"


def test_two_scripts_with_two_models(here):
    for name, (model, _) in (("a.h5", builds.encoder()), ("b.h5", builds.port())):
        with divergence.record(name):
            model(builds.encoder()[1]).sum().backward()
    assert divergence.diff("a.h5", "b.h5", pairs={"stem": "first"}).verdict == "rounding"


def with_a_head(rate=0.1, outputs=("logits", "hidden")):
    def forward(self, x):
        made = {"hidden": self.body(x)}
        made["logits"] = self.head(self.drop(made["hidden"]))
        return {name: made[name] for name in outputs}

    torch.manual_seed(0)
    return zoo.Net(forward, body=nn.Linear(6, 24), drop=nn.Dropout(rate), head=nn.Linear(24, 3))


@pytest.mark.parametrize("lacking", [0, 1])
def test_an_output_that_one_model_lacks_is_never_agreement(lacking):
    models = [with_a_head(), with_a_head()]
    models[lacking] = with_a_head(outputs=["hidden"])
    result = divergence.compare(models[0], torch.randn(5, 6), other=models[1])
    assert result.exit_status == 2
    assert f"side {1 - lacking}'s output logits" in [item.what for item in result.unchecked if item.essential]


@pytest.mark.parametrize(("rate", "expected"), [(0.1, []), (0.5, [("drop", "setup", "code")])])
def test_dropout_rates_are_compared_though_both_are_set_to_zero(rate, expected):
    result = divergence.compare(with_a_head(), torch.randn(5, 6), other=with_a_head(rate), train=True)
    assert (found(result), result.exit_status) == (expected, len(expected))


@pytest.mark.parametrize("gradient_factor", [1.0, 0.0, -1.0, 1.5, None])
def test_the_gradient_of_weights_that_were_fused_is_compared(gradient_factor):
    def fused(self, x):
        weight = self.both.weight
        weight = weight.detach() if gradient_factor is None else GradientTimes.apply(weight, gradient_factor)
        return torch.mul(*(x @ weight.T).chunk(2, -1))

    torch.manual_seed(0)
    model = zoo.Net(lambda self, x: self.p(x) * self.q(x), p=nn.Linear(6, 8, False), q=nn.Linear(6, 8, False))
    other = zoo.Net(fused, both=nn.Linear(6, 16, False))
    other.both.weight.data = torch.cat([model.p.weight.data, model.q.weight.data])
    result = divergence.compare(model, torch.randn(5, 6), other=other)
    assert (result.exit_status == 0) == (gradient_factor == 1.0)
