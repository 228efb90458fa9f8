"""`compile=` as a side, and models that arrive compiled."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import divergence
from divergence.report import advice
from tests.support import builds, faults, zoo

ODD_GELU = "blocks.1.act"


def found(result):
    return [(f.layer, f.phase, f.cause, f.side) for f in result.findings]


def compiled_with(backend, model=None, **options):
    return divergence.compare(*(model or builds.encoder()), devices=f"cpu,cpu+compile={backend}", **options)


def test_a_healthy_model_is_compiled_once_with_gradients_and_once_without():
    builds.COMPILATIONS.clear()
    assert compiled_with("counting").exit_status == 0
    assert builds.COMPILATIONS == {"counting": 2}


@pytest.mark.parametrize("name", ["cnn", "tied_weights", "called_twice", "stateful", "in_place_on_views"])
def test_awkward_models_agree_in_train_mode(name):
    result = compiled_with("aot_eager", zoo.MODELS[name](), train=True)
    assert (found(result), result.exit_status) == ([], 0)


def test_inductor_is_rounding_even_where_its_relus_flip():
    assert compiled_with("on", zoo.flipping_relus()).verdict == "rounding"


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_miscompile_is_placed_and_its_fix_works(phase):
    result = compiled_with(f"wrong_{phase}")
    assert found(result) == [(ODD_GELU, phase, "kernel", 1)]
    (finding,) = result.findings
    assert finding.confirmed and finding.stage == f"the back end wrong_{phase}"
    assert finding.fix.after < finding.fix.before / 20

    (model, x), plain = builds.encoder(), builds.encoder()[0]
    exec("\n".join(advice.remedy(result, finding).lines), {"torch": torch, "model": model})
    for each in (torch.compile(model, backend=f"wrong_{phase}"), plain):
        each(x).sum().backward()
    assert torch.allclose(model.stem.weight.grad, plain.stem.weight.grad, rtol=1e-6, atol=1e-6)


def test_the_compiled_side_may_be_the_first():
    result = divergence.compare(*builds.encoder(), devices="cpu+compile=wrong_forward,cpu")
    assert found(result) == [(ODD_GELU, "forward", "kernel", 0)]


def test_the_search_compiles_only_the_children_of_what_fails():
    builds.COMPILATIONS.clear()
    result = compiled_with("wrong_forward", builds.encoder(depth=8), backward=False)
    assert [finding.layer for finding in result.findings] == [ODD_GELU]
    assert builds.COMPILATIONS["wrong_forward"] <= 1 + 3 + 8 + 8 + 6  # the tree has 76 layers


def test_the_callers_model_and_compiler_are_left_as_they_were():
    model, x = builds.encoder()
    before = [set(vars(layer)) for layer in model.modules()]
    assert compiled_with("wrong_forward", (model, x)).findings
    assert [set(vars(layer)) for layer in model.modules()] == before
    builds.COMPILATIONS.clear()
    torch.compile(nn.Linear(8, 3), backend="wrong_forward")(x)
    assert builds.COMPILATIONS["wrong_forward"] == 1


def test_a_fault_that_needs_two_layers_is_their_parents():
    torch.manual_seed(0)
    model = zoo.chain(a=nn.Linear(8, 8), gate=zoo.chain(b=nn.Tanh(), c=nn.Sigmoid()), d=nn.Linear(8, 2))
    assert found(compiled_with("wrong_when_fused", (model, torch.randn(4, 8)))) == [
        ("gate", "forward", "kernel", 1)
    ]


def test_a_kernel_that_is_wrong_uncompiled_too_is_not_the_compilers_fault():
    with faults.planted("convolution", faults.scaled(1.001), faults.weight_is(24, 16)):
        result = divergence.compare(*zoo.cnn(), devices=f"{faults.PAIR}+compile=counting")
    assert [(f.layer, f.stage, f.op.name) for f in result.findings] == [("down", None, "convolution")]


@pytest.mark.parametrize("part", ["", "blocks.1"])
def test_a_model_that_arrives_compiled_is_compared_as_it_is(part, here):
    model, x = builds.arrives_compiled(part)
    assert divergence.compare(model, x, devices="cpu,cpu").verdict == "identical"
    assert found(divergence.compare(model, x, devices="cpu,cpu+compile=off")) == [
        (ODD_GELU, "forward", "kernel", 0)
    ]


@pytest.mark.parametrize("part", ["", "blocks.1"])
def test_run_finds_a_miscompile_in_a_script(part, here, shell):
    for name, build in (("a", "encoder()"), ("b", f"arrives_compiled({part!r})")):
        script = f"from tests.support import builds\nmodel, x = builds.{build}\nprint(model(x).sum().item())"
        (here / "script.py").write_text(script)
        assert shell("run", "-o", f"{name}.h5", "script.py").returncode == 0
    assert found(divergence.diff("a.h5", "b.h5")) == [(ODD_GELU, "forward", "kernel", 1)]


def test_a_compiled_trace_travels(verdict):
    verdict("record", "tests.support.builds:arrives_compiled", "-o", "a.h5")
    result = divergence.compare(builds.encoder()[0], against="a.h5")
    assert found(result) == [(ODD_GELU, "forward", "kernel", 0)]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_reproducer_fails_only_with_the_faulty_back_end(phase, here, shell):
    compiled_with(f"wrong_{phase}", output="r.h5")
    assert "registers the back end" in shell("repro", "r.h5").stdout
    script = (here / "repro" / "repro.py").read_text()
    statuses = [
        subprocess.run([sys.executable, "-c", text], capture_output=True, env=os.environ).returncode
        for text in (f"import tests.support.builds\n{script}", script.replace(f"wrong_{phase}", "aot_eager"))
    ]
    assert statuses == [1, 0]


def test_random_draws_in_compiled_code_give_no_verdict():
    model = zoo.ending_in(lambda self, x: x + torch.randn_like(x))
    result = compiled_with("aot_eager", model)
    assert (result.verdict, result.exit_status) == ("inconclusive", 2)


def test_an_unknown_or_failing_back_end_is_refused():
    with pytest.raises(divergence.DivergenceError, match="has no back end 'nonsense'"):
        compiled_with("nonsense")
    model, x = builds.encoder()
    with pytest.raises(divergence.DivergenceError, match="its compiler raised ZeroDivisionError"):
        divergence.compare(torch.compile(model, backend=lambda *_: 1 / 0), x, devices="cpu,cpu")


@torch.compile(backend="wrong_forward")
def activation(x):
    return nn.functional.gelu(x)


class CallsCompiledFunction(nn.Module):
    def forward(self, x):
        return activation(x)


def test_a_layer_that_calls_a_compiled_function_runs_it_compiled():
    model, x = builds.encoder()
    model.blocks[1].act, before = CallsCompiledFunction(), model(x)
    assert found(divergence.compare(model, x, devices="cpu+compile=off,cpu")) == [
        (ODD_GELU, "forward", "kernel", 1)
    ]
    assert not torch.equal(model(x), before)
