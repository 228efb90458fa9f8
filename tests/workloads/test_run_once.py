"""A script's own Python runs once: its calls are checked by replaying their recorded ops."""

import logging
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import divergence
from divergence import cli
from divergence.sides.torch.observe.episode import RecordedCall
from divergence.sides.torch.recorded import known_tensors, step_writer
from tests.support import builds, zoo
from tests.support.cases import CASES, answers
from tests.support.faults import planted, scaled
from tests.support.zoo import Net, around

pytestmark = pytest.mark.filterwarnings("ignore")
RAN = []  # what the scripts' own code has done


@pytest.fixture(autouse=True)
def nothing_has_run():
    RAN.clear()


def record(path, model, x, fault=nullcontext):
    """One forward and backward pass, where planted faults strike. Gives the result and the recording."""
    with fault(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        with divergence.record(path) as recorded:
            if (result := model(x)).requires_grad:
                result.square().sum().backward()
            ran = list(RAN)
        assert ran == RAN
    with divergence.open_trace(path) as trace:
        return recorded.result, trace.recording(trace.keys[0])


def unchecked(recording):
    return [call.layer for call in recording.calls if not call.checked]


def lacks_control(recording):
    return [entry.slot for entry in recording.results() if entry.role != "state" and not entry.control]


def logged(name, result=None):
    RAN.append(name)
    return result


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = logged("forward", x.sigmoid())
        ctx.save_for_backward(x, result := x * gate)
        ctx.gate = gate
        return result

    @staticmethod
    def backward(ctx, gradient):
        _, result = ctx.saved_tensors
        return logged("backward", gradient * torch.lerp(result, torch.ones(()), ctx.gate))


swish = Swish.apply  # bound before any recording begins
TOTAL, MASK = torch.zeros(()), torch.linspace(0, 1, 32)


def with_hooks_of_every_kind():
    model, x = around(lambda self, x: logged("forward", x.tanh()))
    model.a.register_forward_pre_hook(lambda _, given: logged("before", given[0] * 2))
    model.a.register_forward_hook(lambda _, __, made: logged(made.detach().numpy().sum().item()))
    model.b.register_forward_hook(lambda _, __, made: logged("after", made.sin()))
    model.b.register_full_backward_hook(lambda _, made, __: logged("backward", (made[0] * 0.5,)))
    model.b.register_full_backward_pre_hook(lambda *_: logged("before backward"))
    model.a.weight.register_hook(lambda _: logged("weight"))
    model.a.bias.register_post_accumulate_grad_hook(lambda _: logged("accumulated"))
    return model, x


def hooks_a_tensor(self, x):
    (inner := x.tanh()).register_hook(lambda gradient: logged(float(gradient.sum())))
    return inner * 2


def writes_to_globals(self, x):
    TOTAL.add_(x.detach().mean())
    return logged(float(TOTAL), x * MASK + TOTAL)


def rounds_its_data(self, x):
    y = x.tanh() * 4
    y.data = y.data.sin()
    return logged("forward", y * 2)


def checkpoints(reentrant):
    return lambda self, x: checkpoint(lambda h: logged("part", h.sin() * h), x, use_reentrant=reentrant)


class OwnLstm(nn.LSTM):
    def forward(self, x):
        return logged("forward", super().forward(x)[0])


def compiled(function):
    model, x = around(function)
    model.a.register_forward_hook(lambda *_: logged("hook"))
    return torch.compile(model, backend="aot_eager"), x


SCRIPTS = {
    "hooks": with_hooks_of_every_kind,
    "tensor hook": lambda: around(hooks_a_tensor),
    "globals": lambda: around(writes_to_globals),
    "data": lambda: around(rounds_its_data),
    "function": lambda: around(lambda self, x: swish(x.tanh()) * 2),
    "checkpoint": lambda: around(checkpoints(False)),
    "reentrant checkpoint": lambda: around(checkpoints(True)),
    "subclass": lambda: around(lambda self, x: self.lstm(x), lstm=OwnLstm(32, 32)),
    "compiled": lambda: compiled(lambda self, x: logged("forward", x.tanh())),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_code_runs_again_and_every_call_is_checked(tmp_path, name):
    result, recording = record(tmp_path / "a.h5", *SCRIPTS[name]())
    assert RAN and (result.findings, recording.notes) == ([], [])
    assert (unchecked(recording), lacks_control(recording)) == ([], [])
    assert all(entry.check for entry in recording.entries if entry.is_own_work)


def test_what_is_switched_on_around_a_block_hears_nothing_of_the_checks(tmp_path):
    class Listening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return logged(func, func(*args, **(kwargs or {})))

    with (
        nn.modules.module.register_module_forward_hook(lambda *_: logged("every module")),
        torch.autograd.graph.saved_tensors_hooks(lambda t: logged("packed", t.detach()), lambda t: t),
        Listening(),
    ):
        _, recording = record(tmp_path / "a.h5", *zoo.cnn())
    assert {"every module", "packed"} < set(RAN) and unchecked(recording) == []


def test_an_optimizers_own_step_is_taken_once(tmp_path, monkeypatch):
    class Logging(torch.optim.Adam):
        def step(self):
            return logged("subclass", super().step())

    model, x = zoo.cnn()
    plain = torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: logged("replaced", plain(self)))
    optimizers = Logging(model.stem.parameters()), torch.optim.SGD(model.head.parameters())
    with divergence.record(tmp_path / "a.h5"):
        model(x).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert RAN == ["subclass", "replaced"]


WRITER = """
import atexit, logging, pathlib, sys, torch, warnings
from tests.support import zoo

logging.basicConfig(filename="log.txt", level=logging.INFO, format="%(message)s")
held, seen = open("held.txt", "w"), []

def save(layer, given, made):
    seen.append(float(made.sum()))
    torch.save(made, f"batch{n}.pt")
    print(seen[-1], file=held, flush=True)
    print("hooked", file=sys.stderr)
    logging.info("batch %s", n)

model, x = zoo.cnn()
model.pool.register_forward_hook(save)
atexit.register(lambda: pathlib.Path("seen.txt").write_text(repr(seen)))
with torch.no_grad():
    for n in range(3):
        model(x + n)
"""


def test_run_leaves_every_file_and_log_as_the_script_alone_does(here, shell):
    def take_files():
        found = {path.name: path.read_bytes() for path in [*here.glob("*.pt"), *here.glob("*.txt")]}
        for name in found:
            (here / name).unlink()
        return found

    (here / "writer.py").write_text(WRITER)
    subprocess.run([sys.executable, "writer.py"], check=True, capture_output=True)
    alone = take_files()
    assert shell("run", "-o", "a.h5", "writer.py").stderr.count("hooked") == 3
    assert take_files() == alone and len(alone) == 6
    with divergence.open_trace("a.h5") as trace:
        assert unchecked(trace.recording(trace.keys[0])) == []


# What the ops can still show


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.answer[0][2] == "kernel"])
def test_a_faulty_kernel_is_named_with_its_op_and_its_cure(tmp_path, name):
    model, x = CASES[name].build()
    x = x.requires_grad_().clone() if x.is_floating_point() else x
    result, _ = record(tmp_path / "a.h5", model, x, CASES[name].fault)
    assert answers(result) == CASES[name].answer
    assert "onednn=on" in [tried.switch for tried in result.findings[0].experiments if tried.fixed]


def test_a_faulty_op_in_a_custom_backward_pass_is_named(tmp_path):
    result, _ = record(
        tmp_path / "a.h5", *SCRIPTS["function"](), lambda: planted("lerp.Tensor", scaled(1.001))
    )
    assert answers(result) == [("middle", "backward", "kernel", "lerp")]


def test_a_faulty_op_in_a_hook_is_named_with_its_line(tmp_path):
    result, _ = record(tmp_path / "a.h5", *with_hooks_of_every_kind(), lambda: planted("sin", scaled(1.001)))
    assert (
        answers(result) == [("b", "forward", "kernel", "sin")] and "made.sin()" in result.findings[0].source
    )


@pytest.mark.parametrize(
    ("op", "cure", "build"),
    [
        ("_scaled_dot_product_flash_attention_for_cpu", "sdpa=math", zoo.attention),
        ("_transformer_encoder_layer_fwd", "fastpath=off", lambda: fused_layer(F.gelu)),
    ],
)
def test_a_fused_kernel_can_be_turned_off(tmp_path, op, cure, build):
    spoil = scaled(1.001, 0 if "dot" in op else None)
    (finding,) = record(tmp_path / "a.h5", *build(), lambda: planted(op, spoil))[0].findings
    assert finding.op.name == op and cure in [tried.switch for tried in finding.experiments if tried.fixed]


def fused_layer(activation, **options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, **options)
    return layer.eval().requires_grad_(False), torch.randn(3, 8, 16)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks", [(), ("src_mask",), ("src_key_padding_mask",), ("src_mask", "src_key_padding_mask")]
)
def test_the_fused_encoder_layer_agrees_with_its_general_form(tmp_path, norm_first, masks):
    layer, x = fused_layer(F.relu, norm_first=norm_first)
    given = {
        "src_mask": torch.ones(8, 8, dtype=torch.bool).triu(1),
        "src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [5], [3]]),
    }
    model = Net(lambda self, x: self.layer(x, **{name: given[name] for name in masks}), layer=layer)
    result, recording = record(tmp_path / "a.h5", model, x)
    assert "_transformer_encoder_layer_fwd" in recording.calls[1].ops
    assert (result.findings, unchecked(recording)) == ([], [])


def test_a_weight_that_autocast_cast_for_an_earlier_call_still_gets_its_gradient_checked(tmp_path):
    model, x = zoo.called_twice()
    with divergence.record(tmp_path / "a.h5"):
        with torch.autocast("cpu", torch.bfloat16):
            result = model(x)
        result.float().square().sum().backward()
    with divergence.open_trace(tmp_path / "a.h5") as trace:
        gradients = [e for e in trace.recording(trace.keys[0]).role("grad") if e.path == "weight"]
    assert [bool(entry.check) for entry in gradients] == [True] * 3


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_miscompile_is_found_without_tracing_the_model_again(tmp_path, phase):
    torch.compiler.reset()  # earlier tests count against its limit on compilations
    model, x = builds.encoder(depth=2)
    model.blocks[1].act.register_forward_hook(lambda *_: logged("hook"))
    result, _ = record(tmp_path / "a.h5", torch.compile(model, backend=f"wrong_{phase}"), x)
    assert [(f.layer, f.phase, f.cause) for f in result.findings] == [("blocks.1.act", phase, "kernel")]
    assert result.findings[0].graph is not None and RAN == ["hook"]


def test_repro_works_from_a_script(here, verdict):
    case = CASES["weight gradient"]
    with divergence.record("a.h5"):
        model, x = case.build()
        model(x).square().sum().backward()
    record("b.h5", *case.build(), case.fault)
    assert verdict("diff", "a.h5", "b.h5", "-o", "r.h5")[0] == 1
    cli.run(["repro", "r.h5"])
    assert "convolution_backward" in (here / "repro" / "repro.py").read_text()


# What they cannot show


@torch.library.custom_op("tests::logged_sine", mutates_args=())
def logged_sine(x: torch.Tensor) -> torch.Tensor:
    return logged("kernel", x.sin())


@torch._dynamo.allow_in_graph
def left_untraced(x):
    return logged("untraced", x.sin())


def through_numpy(self, x):
    return x + torch.from_numpy(logged("forward", np.sin(x.detach().numpy())))


def fills_memory_unseen(self, x):
    made = torch.empty_like(x, requires_grad=False)
    made.numpy()[...] = logged("forward", 1.0)
    return x * made


def changes_a_gradient(self, x):
    (inner := x.tanh()).register_hook(lambda gradient: logged("hook", gradient * 0.1))
    return inner * 2


def with_old_style_hook():
    model, x = around(lambda self, x: self.act(x), act=nn.Tanh())
    model.middle.act.register_backward_hook(lambda _, made, __: logged("hook", (made[0].clamp(min=0),)))
    return model.eval(), x


def breaks_the_graph(self, x):
    return torch.compiler.disable(lambda h: logged("eager", h.sin()))(x)


@pytest.mark.parametrize(
    ("build", "layer", "words"),
    [
        (lambda: around(lambda self, x: x + logged_sine(x.detach())), "middle", "not one of torch's own"),
        (lambda: around(through_numpy), "middle", "outside torch"),
        (lambda: around(fills_memory_unseen), "middle", "none of torch's ops"),
        (lambda: around(changes_a_gradient), "middle", "another result"),
        (with_old_style_hook, "middle.act", "another result"),
        (lambda: compiled(breaks_the_graph), "", "outside the graphs"),
        (lambda: compiled(lambda self, x: left_untraced(x)), "", "calls left_untraced"),
    ],
)
def test_what_the_ops_do_not_show_is_listed_and_excuses_nothing(tmp_path, build, layer, words):
    torch.compiler.reset()
    result, recording = record(tmp_path / "a.h5", *build())
    assert (result.findings, unchecked(recording)) == ([], [layer])
    assert any(note.startswith("No float64 check") and words in note for note in result.notes)
    assert all(entry.control.rel < 1e-3 for entry in recording.entries if entry.control)


def test_an_op_that_only_a_log_depends_on_costs_no_check(tmp_path):
    model, x = zoo.cnn()
    model.stem.register_forward_hook(lambda _, __, made: logging.debug(logged_sine(made.detach()).tolist()))
    assert unchecked(record(tmp_path / "a.h5", model, x)[1]) == [] and RAN == ["kernel"]


def test_a_number_that_python_computed_is_listed(tmp_path):
    model, x = around(lambda self, x: self.part(x)[0], part=Net(lambda self, x: (x * 2, x.sum().item())))
    (note,) = record(tmp_path / "a.h5", model, x)[0].notes
    assert note.startswith("No float64 check for the numbers") and "middle.part" in note


def test_only_the_used_part_of_a_large_outside_table_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(known_tensors, "_ROOM_FOR_COPIES", 0)
    table = torch.randn(10_000, 32)
    assert unchecked(record(tmp_path / "a.h5", *around(lambda self, x: x * table[7]))[1]) == []
    result, recording = record(tmp_path / "b.h5", *around(lambda self, x: x * table.mean(0)))
    assert unchecked(recording) == ["middle"] and "too large to keep" in result.notes[0]


def test_a_call_with_too_many_ops_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(step_writer, "MOST_EVENTS", 5)
    result, _ = record(tmp_path / "a.h5", *zoo.cnn())
    assert (result.coverage, result.findings) == (0, []) and "ops in one call" in result.notes[0]


@pytest.mark.parametrize("place", [(RecordedCall, "runner"), (known_tensors.KnownTensors, "made")])
def test_a_failure_of_ours_is_in_the_trace_and_blocks_agreement(tmp_path, monkeypatch, place):
    monkeypatch.setattr(*place, lambda *_: [][0])
    record(tmp_path / "a.h5", *zoo.cnn())
    result = divergence.diff(tmp_path / "a.h5", tmp_path / "a.h5")
    assert result.exit_status == 2 and any(i.essential and "IndexError" in i.reason for i in result.unchecked)
