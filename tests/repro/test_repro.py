"""`divergence repro`. Kernel faults are planted, so that no test depends on a bug of one torch version."""

import ast
import getpass
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from divergence import cli
from divergence.errors import DivergenceError
from divergence.numerics.limits import Limit
from divergence.numerics.measure import Difference
from divergence.repro import script, search
from divergence.repro.case import Case, Code, choose
from divergence.repro.operands import Operand, OperandLayout
from divergence.repro.trials import TrialFailed, Trials
from divergence.sides.torch import internals, ops, tensors
from divergence.spec import SideSpec
from divergence.trace.reader import Trace
from divergence.trace.result import Finding, Result
from divergence.trace.schema import Header, Op, SideInfo, Stored

# A torch whose float32 kernels go wrong while oneDNN is off. As sitecustomize, it reaches every child.
FAULTS = """
import random, warnings, torch
library = torch.library.Library("aten", "IMPL")

def plant(name, spoil):
    real = torch.library.get_kernel("aten::" + name, "CPU")
    def kernel(keys, x, *args, **kwargs):
        result = real.call_boxed(keys, x, *args, **kwargs)
        faulty = not torch.backends.mkldnn.enabled and x.dtype == torch.float32
        return spoil(result, x) if faulty else result
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)

plant("silu_", lambda y, x: y if x.is_contiguous() else y.mul_(1.01))
plant("convolution_backward", lambda g, x: (g[0], g[1] * 1.01, g[2]))
plant("softplus", lambda y, x: y * 1.01 if (x == 0.123456).any() else y)
plant("cumsum", lambda y, x: y * (1 + 1e-2 * random.SystemRandom().random()))
"""
MODELS = """
import torch
from torch import nn

class Total(nn.Module):
    def forward(self, x):
        return x.cumsum(1)

class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.soft = nn.Conv2d(6, 12, 3), nn.SiLU(inplace=True), nn.Softplus()
        self.total = Total()

    def forward(self, x):
        return self.act(self.conv(x).transpose(1, 3)), self.soft(x), self.total(x)

def faulty():
    torch.manual_seed(0)
    x = torch.randn(4, 6, 18, 22)
    x[1, 2, 3, 4] = 0.123456
    return Faulty(), x

def linear():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("a\\nimport os", nn.Linear(64, 32))
    return model, torch.randn(16, 64)
"""
aten = torch.ops.aten


def python(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def work(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("repro")
    (folder / "repro_models.py").write_text(MODELS)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(FAULTS)
    return folder


@pytest.fixture
def faulty_torch(work: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PYTHONPATH", str(work / "site"), prepend=":")


@pytest.fixture(scope="module")
def planted(work: Path) -> dict[str, list[str]]:
    """For each planted fault, the arguments that name its finding."""
    path = f"{work}/faulty.h5"
    command = ["compare", f"{work}/repro_models.py:faulty", "--devices", "cpu,cpu+onednn=off", "-o", path]
    done = python("-c", f"{FAULTS}\nfrom divergence.cli import run\nraise SystemExit(run({command!r}))")
    assert done.returncode == 1, done.stderr
    with Trace(path) as trace:
        findings = enumerate(trace.result().findings, 1)
    return {finding.op.name: [path, "--finding", str(number)] for number, finding in findings if finding.op}


@pytest.fixture(scope="module")
def emulated(work: Path) -> Path:
    path = work / "tf32.h5"
    words = [
        "compare",
        f"{work}/repro_models.py:linear",
        "--devices",
        "cpu,cpu+tf32=emulate",
        "--no-backward",
    ]
    assert cli.run([*words, "-o", str(path)]) == 1
    return path


def repro(capsys: pytest.CaptureFixture[str], folder: Path, *words: object) -> tuple[int, str]:
    capsys.readouterr()
    status = cli.run(["repro", *map(str, words), "-o", str(folder)])
    return status, "".join(capsys.readouterr())


def edited(source: Path, folder: Path, change) -> Path:
    """A copy of a result after `change(its JSON)`."""
    path = folder / "edited.h5"
    path.write_bytes(source.read_bytes())
    with h5py.File(path, "r+") as file:
        result = json.loads(bytes(file["result"][0]))
        change(result)
        del file["result"]
        file["result"] = np.array([json.dumps(result).encode()])
    return path


def test_a_stride_bug_in_place_shrinks_and_passes_once_fixed(
    planted, faulty_torch, tmp_path, capsys, monkeypatch
):
    status, said = repro(capsys, tmp_path, *planted["silu"])
    assert status == 0 and "Reproduced in a fresh process" in said and "to 16 elements" in said
    text = (tmp_path / "repro.py").read_text()
    assert "as_strided((2, 2, 2, 2), (8, 1, 2, 4))" in text and "mkldnn.enabled = False" in text
    assert [path.name for path in tmp_path.iterdir()] == ["repro.py"]
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [ast.unparse(node) for node in imports] == ["import sys", "import torch"]
    monkeypatch.undo()
    assert python(tmp_path / "repro.py").returncode == 0


def test_a_backward_op(planted, faulty_torch, tmp_path, capsys):
    status, said = repro(capsys, tmp_path, *planted["convolution_backward"])
    assert status == 0 and "backward" in said and "shrank" in said


def test_real_tensors_are_included_only_on_request(planted, faulty_torch, tmp_path, capsys):
    status, said = repro(capsys, tmp_path, *planted["softplus"])
    assert status == 1 and "--with-data" in said and not list(tmp_path.iterdir())
    (tmp_path / "repro.bin").write_text("mine")
    status, said = repro(capsys, tmp_path, *planted["softplus"], "--with-data")
    assert status == 0 and "repro-2.bin holds your real tensors" in said
    assert (tmp_path / "repro.bin").read_text() == "mine"


def test_a_nondeterministic_op_is_run_repeatedly(planted, faulty_torch, tmp_path, capsys):
    status, said = repro(capsys, tmp_path, *planted["cumsum"])
    assert status == 0 and "reruns differ from the first" in said


def test_a_fault_that_plain_torch_lacks_is_not_reproduced(planted, tmp_path, capsys):
    status, said = repro(capsys, tmp_path, *planted["convolution_backward"])
    assert status == 1 and "Not reproduced" in said and "Reproduced" not in said


def test_emulation_is_labelled_and_nothing_private_or_foreign_is_written(emulated, tmp_path, capsys):
    def change(result):
        side = result["header"]["sides"][1]
        side["environment"]["hardware"] = '"""\nimport os'
        side["settings"]["threads"] = "1); import os; (1"
        side["spec"] += f"+python={Path.home()}/python"

    (tmp_path / "repro.py").write_text("mine")
    status, said = repro(capsys, tmp_path, edited(emulated, tmp_path, change))
    text = (tmp_path / "repro-2.py").read_text()
    assert status == 0 and "emulation" in said and "EMULATION" in text
    assert not any(
        word in text for word in ("import os", str(Path.home()), f"/{getpass.getuser()}", "repro_models")
    )
    assert (tmp_path / "repro.py").read_text() == "mine"


def test_a_missing_device_is_unverified_and_a_crash_is_not_the_bug(emulated, tmp_path, capsys):
    def change(result):
        result["header"]["sides"][1]["spec"] = "cuda:99"
        result["header"]["sides"][1]["settings"].update({"tf32": "on", "cuda.matmul.fp32_precision": "tf32"})

    status, said = repro(capsys, tmp_path, edited(emulated, tmp_path, change))
    assert status == 1 and "Unverified: this machine has no cuda:99" in said
    assert 'torch.backends.cuda.matmul.fp32_precision = "tf32"' in (tmp_path / "repro.py").read_text()
    assert python(tmp_path / "repro.py").returncode == 2
    assert python("-I", "-S", tmp_path / "repro.py").returncode == 2  # no torch


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overload": "addmm.default(); print(1)"}, "overload name"),
        ({"overload": "__class__.default"}, "op name"),
        ({"overload": "from_file.out"}, "the op from_file"),
        ({"overload": "save.default"}, "the op save"),
        ({"overload": "dim.default"}, "no computing ATen op"),
        ({"arguments": {"self": {"tensor": 0}, "filename": "notes"}}, "the argument filename"),
        ({"arguments": {"self": {"tensor": 0}, "a=print(1), b": 1}}, "parameter name"),
        ({"arguments": {"self": {"tensor": 0}, "dtype": {"torch": "hub.load()"}}}, "the argument dtype"),
        ({"arguments": {"self": {"tensor": 9}}}, "the argument self"),
        ({"operands": [{"dtype": "float32", "shape": [2]}]}, "without its operands"),
        ({"overload": ""}, "not the fault of one op"),
        ({"overload": "_thnn_fused_gru_cell.default"}, "no float64 counterpart"),
        ({"overload": "mkldnn_rnn_layer_backward.default"}, "reads a workspace"),
    ],
)
def test_refusals(emulated, tmp_path, capsys, fields, message):
    path = edited(emulated, tmp_path, lambda result: result["findings"][0]["op"].update(fields))
    status, said = repro(capsys, tmp_path / "out", path)
    assert status == 2 and message in said and not (tmp_path / "out").exists()


def test_the_default_finding_is_a_real_fault():
    op = Op("mm", "forward", "mm.default", operands=(Stored("float32", (1,), ref="x"),))
    findings = [
        Finding("a", 0, "setup", "weights"),
        Finding("b", 0, "forward", "tf32", op=op),
        Finding("c", 0, "forward", "kernel", op=op),
    ]
    result = Result(Header("compare"), findings=findings)
    assert (choose(result, None), choose(result, 1)) == (3, 1)
    with pytest.raises(DivergenceError, match="Give 1 to 3"):
        choose(result, 0)
    with pytest.raises(DivergenceError, match="nothing to reproduce"):
        choose(replace(result, findings=[]), None)


def test_the_package_does_not_import_torch():
    assert python("-c", "import sys, divergence.repro; sys.exit('torch' in sys.modules)").returncode == 0


@pytest.fixture(scope="module")
def trials(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Trials]:
    with closing(Trials(tmp_path_factory.mktemp("trials"))) as running:
        yield running


def case_of(func, args, kwargs=None) -> Case:
    """The case of an op call, as if it had been blamed."""
    facts, operands = ops.facts(func), []

    def plain(name, value):
        if isinstance(value, list | tuple):
            return [plain(f"{name}_{i}", item) for i, item in enumerate(value)]
        if not isinstance(value, torch.Tensor):
            return value
        layout = OperandLayout(tuple(value.shape), tensors.layout_of(value).strides, value.storage_offset())
        operands.append(Operand.of(name, tensors.to_array(value).copy(), layout))
        return Code(name, name, is_tensor=True)

    named = {**dict(zip(dict(facts.parameters), args)), **(kwargs or {})}
    arguments = {name: plain(name, value) for name, value in named.items()}
    op = Op(facts.name, "forward", error=Difference())
    return Case(
        facts.name, facts.overload, arguments, tuple(operands), op, SideSpec(), SideInfo("cpu"), False
    )


def verdicts(trials: Trials, case: Case) -> list[search.Failure]:
    trials.script.with_suffix(".bin").write_bytes(script.data(case))
    draws = (None, script.Draw(), script.Draw(1, within_bounds=True))
    return [search.Failure(*trials.check(script.render(case, draw))) for draw in draws]


class Cases(internals.Mode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, Case] = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if ops.facts(func).name in HEALTHY:
            self.seen[ops.facts(func).name] = case_of(func, args, kwargs)
        return func(*args, **(kwargs or {}))


HEALTHY = (
    "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_transformer_encoder_layer_fwd", "_native_multi_head_attention", "mkldnn_rnn_layer",
    "native_batch_norm", "native_layer_norm_backward", "max_pool2d_with_indices_backward",
    "embedding_dense_backward", "cat", "_softmax",
)  # fmt: skip


def test_healthy_ops_and_fused_kernels_pass_on_real_synthetic_and_shrunken_inputs(trials):
    nn = torch.nn
    torch.manual_seed(0)
    x, mask = torch.randn(4, 12, 16, requires_grad=True), torch.full((12, 12), -torch.inf).triu(1)
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    with Cases() as cases:
        outputs = [
            nn.functional.scaled_dot_product_attention(heads, heads, heads, mask),
            nn.MaxPool2d(2)(nn.BatchNorm2d(2).eval()(heads)),
            nn.LayerNorm(16)(nn.Embedding(50, 16)(torch.randint(50, (4, 12)))),
            torch.cat([x[:, :, 3:], (x[:, :, :12] + mask).softmax(-1)], -1),
        ]
        torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])
        with torch.no_grad():
            nn.LSTM(16, 8, bidirectional=True)(x)
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()(x, mask)
            nn.MultiheadAttention(16, 2, batch_first=True).eval()(x, x, x, attn_mask=mask.isinf())
    assert set(HEALTHY) - set(cases.seen) <= {"mkldnn_rnn_layer"}
    for name, case in cases.seen.items():
        assert all(found.error <= found.limit for found in verdicts(trials, case)), name
        for sizes in search._halvings(case):
            assert not search._fails(trials, case.resized(sizes), script.Draw(), search.Failure(1, 1e-3)), (
                name
            )


@pytest.mark.parametrize(("layer", "mode"), [(torch.nn.LSTM, 2), (torch.nn.GRU, 3)])
def test_the_cudnn_rnn_script_runs_through_the_public_function(trials, layer, mode):
    weights = [p.detach() for p in layer(6, 8, 2, bidirectional=True).parameters()]
    state = torch.zeros(4, 3, 8)
    cell = state if mode == 2 else None
    args = (
        torch.randn(3, 5, 6),
        weights,
        4,
        None,
        state,
        cell,
        mode,
        8,
        0,
        2,
        True,
        0.0,
        False,
        True,
        [],
        None,
    )
    assert all(
        0 < found.error <= found.limit for found in verdicts(trials, case_of(aten._cudnn_rnn.default, args))
    )


def test_a_cuda_fault_beneath_tf32_runs_with_tf32_off():
    settings = {"tf32": "on", "cudnn.conv.fp32_precision": "tf32", "benchmark": "on"}
    case = case_of(aten.mm.default, (torch.ones(2, 2), torch.ones(2, 2)))
    case = replace(case, side=SideSpec("cuda"), info=SideInfo("cuda", settings=settings))
    fault, tf32 = (
        script.render(replace(case, blames_tf32=blamed), script.Draw()) for blamed in (False, True)
    )
    assert 'conv.fp32_precision = "ieee"' in fault and "cudnn.benchmark = True" in fault
    assert 'conv.fp32_precision = "tf32"' in tf32 and "ieee" not in tf32


def test_ill_conditioned_inputs_are_not_taken_for_a_bug(trials):
    x = 3000 + torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    case = case_of(aten.native_layer_norm.default, (x, [64], None, None, 1e-5))
    narrow, exact = torch.layer_norm(x, [64]), torch.layer_norm(x.double(), [64])
    assert (narrow - exact).norm() / exact.norm() > Limit.nominal("float32").rel
    assert all(found.error < found.limit for found in verdicts(trials, case))


def test_a_stand_in_must_fail_in_the_same_way_and_with_a_margin():
    real = search.Failure(1.0, 1e-3)
    assert search.Failure(1e-2, 1e-3).resembles(real)
    assert not search.Failure(2e-3, 1e-3).resembles(real)
    assert not search.Failure(float("inf"), 1e-3).resembles(real)


def test_the_search_survives_a_dying_process(trials):
    with pytest.raises(TrialFailed, match="status 7"):
        trials.check("import os; os._exit(7)")
    assert trials.check("check = lambda: 5") == 5
