"""A float model against its quantised form."""

import copy

import pytest
import torch
import torchao.quantization as torchao
from torch import nn
from torch.ao import quantization as ao

import divergence
from divergence.report import advice, privacy
from tests.benchmarks.published_builds import ranked_by_plain_torch
from tests.support import builds, zoo


def found(result):
    return [(finding.layer, finding.cause, finding.side) for finding in result.findings]


def dynamic(model):
    return ao.quantize_dynamic(model, {nn.Linear})


def with_torchao(model, config=None):
    torchao.quantize_(model := copy.deepcopy(model), config or torchao.Int8WeightOnlyConfig())
    return model


def test_one_finding_ranks_the_layers_as_plain_torch_does():
    encoder, x = builds.encoder()
    model = zoo.Net(lambda self, x: {"y": self.encoder(x)}, encoder=encoder)
    (finding,) = divergence.compare(model, x, other=dynamic(model)).findings
    plain = ranked_by_plain_torch(model, {"x": x})
    assert (finding.cause, finding.side) == ("precision", 1)
    assert finding.layers == sorted(plain, key=plain.get, reverse=True)


@pytest.mark.parametrize("quantise", [dynamic, with_torchao])
@pytest.mark.parametrize("has_numbers_for_names", [False, True])
def test_the_lines_keep_the_worst_layers_in_floating_point(quantise, has_numbers_for_names):
    model, x = builds.encoder()
    if has_numbers_for_names:
        model, x = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))), torch.randn(8, 32)
    result = divergence.compare(model, x, other=quantise(model))
    names = {"torch": torch, "model": copy.deepcopy(model)}
    shown = privacy.readable(result)
    exec("\n".join(advice.remedy(shown, shown.findings[0]).lines), names)
    if "filter_fn" in names:
        torchao.quantize_(names["model"], torchao.Int8WeightOnlyConfig(), names["filter_fn"])
    with torch.no_grad():
        before, after = ((each(x) - model(x)).norm() for each in (quantise(model), names["model"]))
    assert 0 < after < 0.85 * before


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (torchao.Int8DynamicActivationInt8WeightConfig(), "int8"),
        (torchao.Float8WeightOnlyConfig(), "float8"),
        (torchao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=torchao.PerGroup(8)), "int4"),
    ],
)
def test_torchao_formats(config, name):
    model, x = builds.encoder()
    result = divergence.compare(model, x, other=with_torchao(model, config))
    assert found(result) == [("stem", "precision", 1)] and result.findings[0].detail.endswith(name)


@pytest.mark.parametrize("quantise", [dynamic, with_torchao])
def test_a_fault_does_not_hide_in_the_quantisation(quantise):
    model, x = builds.encoder()
    wrong = builds.changed(model, blocks__1__up=1.2)
    wrong.blocks[2].norm.eps = 0.01
    assert found(divergence.compare(model, x, other=quantise(wrong), allow="precision"))[1:] == [
        ("blocks.1.up", "weights", 1),
        ("blocks.2.norm", "code", None),
    ]


def statically_quantised():
    torch.manual_seed(0)
    model = zoo.chain(
        quant=ao.QuantStub(),
        a=nn.Conv2d(3, 8, 3),
        norm=nn.BatchNorm2d(8),
        a_act=nn.ReLU(),
        b=nn.Conv2d(8, 8, 3),
        b_act=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(32, 5),
        back=ao.DeQuantStub(),
    ).eval()
    other, x = ao.fuse_modules(model, [["a", "norm", "a_act"], ["b", "b_act"]]), torch.randn(8, 3, 16, 16)
    other.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)
    other = ao.prepare(other)
    other(x)
    return model, x, ao.convert(other)


def test_static_quantisation_names_the_fused_layers_and_a_scale_that_clips():
    model, x, other = statically_quantised()
    (finding,) = divergence.compare(model, x, other=other).findings
    assert (finding.cause, sorted(finding.layers)) == ("precision", ["a", "b", "head", "quant"])
    other.b.scale /= 10
    assert found(divergence.compare(model, x, other=other))[1:] == [("b", "weights", 1)]


def test_saved_torchao_weights_need_trust_and_stay_quantised(here, verdict, refused):
    torch.save(with_torchao(builds.encoder()[0]).state_dict(), "int8.pt")
    words = "tests.support.builds:encoder", "int8.pt", "--other-model", "tests.support.builds:encoder"
    assert "--trust" in refused(*words)
    status, report = verdict("compare", *words, "--trust", "--allow", "precision")
    assert (status, [finding["cause"] for finding in report["findings"]]) == (0, ["precision"])
    assert not report["backward"]


def test_the_float_model_must_come_first():
    model, x = builds.encoder()
    with pytest.raises(divergence.DivergenceError, match="Swap the two"):
        divergence.compare(dynamic(model), x, other=model)


def test_two_quantised_models_must_agree():
    model, x = builds.encoder()
    assert divergence.compare(dynamic(model), x, other=dynamic(model)).verdict == "identical"
    result = divergence.compare(dynamic(model), x, other=dynamic(builds.changed(model, blocks__1__up=2)))
    assert [place[:2] for place in found(result)] == [("blocks.1.up", "weights")]


def test_a_quantised_model_that_is_compiled():
    model, x = builds.encoder()
    result = divergence.compare(model, x, other=torch.compile(with_torchao(model), backend="eager"))
    assert [finding.cause for finding in result.findings] == ["precision"]
