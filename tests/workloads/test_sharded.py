"""Real ranks over gloo, against one process and against each other."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
from filelock import FileLock

import divergence
from divergence.errors import DivergenceError
from tests.conftest import ROOT, needs
from tests.support import ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
ALSO_ON_FOUR = ["fsdp", "tensor", "one-summed"]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Gives a job's trace on 1, 2 or 4 processes. All test processes share one launch of each size."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sharded"

    def launch(count):
        on_two = [name for name in ranks.JOBS if name not in ranks.ON_FOUR]
        names = on_two if count == 2 else [*ranks.ON_FOUR, *ALSO_ON_FOUR]
        names = [name for name in names if "llama" not in name or find_spec("transformers")]
        command = [*ranks.torchrun(count), ranks.__file__, str(folder / str(count)), *names]
        variables = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=900)
        assert done.returncode == 0, done.stderr[-3000:]

    def get(name, count):
        needs(*(["transformers"] if "llama" in name else []))
        path = folder / str(count) / f"{name}.h5"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{count}.lock"):
            if count == 1 and not path.exists():
                ranks.train(ranks.JOBS[name].alone, path)
            elif count > 1 and not any(path.parent.iterdir()):
                launch(count)
        return path

    return get


@pytest.mark.parametrize(
    ("name", "count"), [*((name, 2) for name in ranks.HEALTHY), *((name, 4) for name in ranks.ON_FOUR)]
)
def test_a_healthy_layout_is_rounding_against_one_process(trace, name, count):
    result = divergence.diff(trace(name, 1), trace(name, count))
    assert (result.verdict, result.findings, result.coverage) == ("rounding", [], 1.0)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (("fsdp", 2), ("fsdp", 1), "rounding"),
        (("fsdp", 2), ("fsdp", 4), "rounding"),
        (("tensor", 4), ("tensor", 2), "rounding"),
        (("tensor", 2), ("fsdp", 2), "rounding"),
        (("ddp", 2), ("fsdp", 2), "rounding"),
        (("turns", 2), ("ddp", 2), "rounding"),
        (("hybrid", 4), ("two-ways", 4), "rounding"),
        (("light", 2), ("light-two-ways", 4), "rounding"),
        *(((name, 2), (name, 2), "identical") for name in ("ddp", "fsdp", "tensor", "batch-norm", "uneven")),
        *(((name, 2), (name, 2), "identical") for name in ("sliced", "first-fsdp")),
    ],
)
def test_any_two_layouts_can_be_compared(trace, a, b, verdict):
    result = divergence.diff(trace(*a), trace(*b))
    assert (result.verdict, result.coverage) == (verdict, 1.0)


BOTH = [0, 1]
FAULTS = {
    "one-summed": ("layers.0.mlp.down", "backward", 0, "code", BOTH, "2 times as large on side 1"),
    "light-summed": ("layers.0.mlp.down", "backward", 0, "code", BOTH, "sum where they should average"),
    "all-summed": ("head", "backward", 0, "code", BOTH, "2 times as large on side 1"),
    "summed-late": ("head", "backward", 2, "code", BOTH, "2 times as large on side 1"),
    "divided-twice": ("head", "backward", 0, "code", BOTH, "divide twice"),
    "unwrapped": ("head", "backward", 0, "code", BOTH, "a reduction is missing"),
    "head-not-reduced": ("head", "backward", 0, "code", BOTH, "its mean over them"),
    "head-too-large": ("head", "backward", 0, "code", BOTH, "when the step uses it"),
    "narrow": ("head", "backward", 0, "precision", BOTH, "in bfloat16"),
    "own-norm": ("", "optimizer", 0, "code", BOTH, "clips the gradients by a norm of"),
    "no-forward": ("layers.1.mlp.down", "forward", 0, "code", BOTH, "a reduction is missing"),
    "light-no-forward": ("layers.1.mlp.down", "forward", 0, "code", BOTH, "a reduction is missing"),
    "bfloat16-no-forward": ("layers.1.mlp.down", "forward", 0, "code", BOTH, "a reduction is missing"),
    "two-forward": ("layers.1.mlp.down", "forward", 0, "code", BOTH, "reduce twice"),
    "no-backward": ("layers.1.mlp.up", "backward", 0, "code", BOTH, "a reduction is missing"),
    "seeds": ("embed", "setup", 0, "weights", [1], "drifted apart"),
    "rates": ("embed", "optimizer", 0, "weights", [1], "drifted apart"),
    "same-rows": ("", "setup", 0, "inputs", BOTH, "the same rows"),
    "one-layer": ("layers.1.mlp.act", "setup", 0, "code", [1], "approximate"),
    "batch-norm": ("stats", "forward", 0, "code", BOTH, "its own rows"),
    "not-centred": ("stats", "setup", 1, "code", BOTH, "written mean from its own rows"),
    "own-trust-ratio": ("embed", "optimizer", 0, "code", BOTH, "by a factor of its own"),
    "halves": ("layers.1.mlp", "forward", 0, "code", [1], "a shard for the whole"),
    "flipped": ("layers.1.mlp", "forward", 0, "code", BOTH, "in another order than layers.1.mlp.down"),
    "shrunk": ("", "optimizer", 0, "code", BOTH, "only side 1 changes head.weight"),
    "late-slip": ("layers.0.mlp.act", "forward", 2, "code", BOTH, "its result does not"),
    "other-rows": ("", "setup", 0, "inputs", BOTH, "each is given other rows"),
    "llama-masked": ("", "backward", 0, "code", BOTH, "43.6% to 56.4%"),  # 34 and 44, less the first tokens
    "llama-no-zero-grad": ("lm_head", "backward", 1, "code", BOTH, "when the step uses it"),
    "masked": ("", "backward", 0, "code", BOTH, "42.9% to 57.1%"),  # 36 and 48 targets
    "uneven": ("", "backward", 0, "code", BOTH, "37.5% to 62.5%"),  # 3 and 5 rows
}


@pytest.mark.parametrize("name", ranks.FAULTY)
def test_a_fault_is_one_finding_with_its_layer_ranks_and_cause(trace, name):
    found, *others = divergence.diff(trace(name, 1), trace(name, 2)).findings
    assert [other.reason for other in others] == (["stale_gradients"] if "zero-grad" in name else [])
    *place, words = FAULTS[name]
    assert [found.layer, found.phase, found.step, found.cause, found.ranks] == place
    assert words in found.detail and found.rank == found.ranks[0]


@pytest.mark.parametrize(
    ("a", "b", "layer", "side", "words"),
    [
        (("one-summed", 2), ("fsdp", 1), "layers.0.mlp.down", 0, "2 times as large on side 0"),
        (("fsdp", 2), ("one-summed", 2), "layers.0.mlp.down", None, "2 times as large on side 1"),
        (("fsdp", 2), ("one-summed", 4), "layers.0.mlp.down", None, "4 times as large on side 1"),
        (("ddp", 2), ("unwrapped", 2), "head", 1, "a reduction is missing"),
        (("no-forward", 2), ("tensor", 4), "layers.1.mlp.down", 0, "a reduction is missing"),
        (("ddp", 2), ("seeds", 2), "embed", 1, "on rank 1 is not that on rank 0"),
    ],
)
def test_faults_are_found_on_either_side_and_between_two_launches(trace, a, b, layer, side, words):
    result = divergence.diff(trace(*a), trace(*b))
    assert [(found.layer, found.side) for found in result.findings] == [(layer, side)]
    assert words in result.findings[0].detail and not any(item.essential for item in result.unchecked)


def test_one_finding_lists_just_the_layers_that_sum(trace):
    (found,) = divergence.diff(trace("fsdp", 1), trace("one-summed", 2)).findings
    assert found.layers == ["layers.0.mlp.down", "layers.0.mlp.up", "layers.0.norm"]


@pytest.mark.parametrize(
    ("name", "words"), [("sliced", "layers.0.mlp.up.weight"), ("first-fsdp", "_flat_param")]
)
def test_what_cannot_be_read_is_named_and_is_no_agreement(trace, name, words):
    result = divergence.diff(trace(name, 1), trace(name, 2))
    assert (result.verdict, result.exit_status) == ("inconclusive", 2)
    assert any(words in item.what + item.reason for item in result.unchecked if item.essential)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reversed-later", "could not be matched"),
        ("llama-padded", "only some"),
        ("all-validate", "batch them differently"),
    ],
)
def test_gradients_that_agree_vouch_for_activations_that_cannot_be_read(trace, name, words):
    result = divergence.diff(trace(name, 1), trace(name, 2))
    assert result.verdict == "rounding" and result.coverage < 1
    assert any(words in item.reason for item in result.unchecked)


def test_sides_that_accumulate_differently_are_compared_by_their_gradients(trace, tmp_path):
    ranks.train(replace(ranks.JOBS["ddp"].alone, accumulate=2), tmp_path / "a.h5")  # twice the rows
    result = divergence.diff(tmp_path / "a.h5", trace("ddp", 2))
    assert [(found.phase, found.confirmed) for found in result.findings] == [("backward", False)]
    assert any("accumulation" in item.reason for item in result.unchecked)


@pytest.mark.parametrize("name", ranks.WEIGHED)
def test_recording_adds_no_collective_and_changes_no_bit(trace, name):
    for rank in BOTH:
        recorded, plain = json.loads(trace(name, 2).with_suffix(f".{rank}.json").read_text())
        assert recorded == plain and plain["collectives"] > 0


def test_a_rank_stores_only_its_shard_with_the_mesh_and_placement(trace):
    with divergence.open_trace(trace("two-ways", 4).with_suffix(".rank3.h5")) as file:
        entries = file.recording(file.keys[0]).role("state")
    down = next(e.tensor for e in entries if (e.layer, e.path) == ("layers.0.mlp.down", "weight"))
    assert (down.shape, down.shard.shape, down.shard.mesh, down.shard.coordinate) == (
        (8, 16),
        (16, 32),
        (2, 2),
        (1, 1),
    )
    assert [(split.kind, split.dim) for split in down.shard.splits] == [("shard", 0), ("shard", 1)]


def copied(source, folder, *numbers):
    for rank in numbers:
        shutil.copy(source.with_suffix(f".rank{rank}.h5"), folder / f"b.rank{rank}.h5")
    return folder / "b.h5"


@pytest.mark.parametrize("other", [1, 4])
@pytest.mark.parametrize("missing", [0, 3])
def test_a_missing_rank_is_named(trace, tmp_path, missing, other):
    some = copied(trace("fsdp", 4), tmp_path, *(rank for rank in range(4) if rank != missing))
    result = divergence.diff(trace("fsdp", other), some)
    (gap,) = (item for item in result.unchecked if item.what == f"rank {missing} of side 1")
    assert (result.verdict, result.exit_status) == ("inconclusive", 2) and f"b.rank{missing}.h5" in gap.reason


def test_files_that_are_not_one_whole_launch_are_refused(trace, tmp_path):
    single, mixed = trace("fsdp", 1), copied(trace("fsdp", 2), tmp_path, 0)
    with pytest.raises(DivergenceError, match=r"only rank 0 of 2\. Name the whole launch: .*b\.h5"):
        divergence.diff(single, tmp_path / "b.rank0.h5")
    shutil.copy(tmp_path / "b.rank0.h5", tmp_path / "b.rank1.h5")
    with pytest.raises(DivergenceError, match="is the trace of rank 0"):
        divergence.diff(single, mixed)
    with pytest.raises(DivergenceError, match="different launches"):
        divergence.diff(single, copied(trace("fsdp", 4), tmp_path, 1))
    copied(trace("fsdp", 4), tmp_path, 2, 3)  # an earlier, larger launch's files do no harm
    assert divergence.diff(single, copied(trace("fsdp", 2), tmp_path, 0, 1)).verdict == "rounding"


SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model, x, rank = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(4, 4), None
if "RANK" in os.environ:
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    x = x.chunk(2)[rank := dist.get_rank()]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    loss = model(x).square().mean()
    if (rank, step) == (1, 2) and "dies" in sys.argv:
        os._exit(1)
    loss.backward()
    optimizer.step()
"""


def test_run_under_torchrun_and_a_rank_that_dies(here, shell, verdict):
    (here / "train.py").write_text(SCRIPT)
    assert shell("run", "-o", "a.h5", "train.py").returncode == 0
    done = shell("run", "-o", "b.h5", "train.py", python=ranks.torchrun(2), **LOOPBACK)
    assert done.returncode == 0 and "divergence diff b.h5 OTHER.h5" in done.stdout + done.stderr
    status, report = verdict("diff", "a.h5", "b.h5")
    assert (status, report["verdict"]) == (0, "rounding")
    assert shell("run", "-o", "c.h5", "train.py", "dies", python=ranks.torchrun(2), **LOOPBACK).returncode
    status, report = verdict("diff", "a.h5", "c.h5")
    assert (status, report["findings"]) == (2, []) and "1 of side 1" in json.dumps(report["unchecked"])
    assert report["coverage"] == 1.0  # of the steps before
    shutil.copy("b.rank0.h5", "c.rank0.h5")
    with pytest.raises(DivergenceError, match="different launches"):
        divergence.diff("a.h5", "c.h5")


def test_every_report_names_the_ranks_and_the_remedy(trace, verdict, here, capsys):
    words = "--markdown", "r.md", "--html", "r.html"
    status, report = verdict("diff", trace("seeds", 1), trace("seeds", 2), *words)
    assert (status, report["findings"][0]["ranks"], report["findings"][0]["rank"]) == (1, [1], 1)
    for text in (capsys.readouterr().out, (here / "r.md").read_text(), (here / "r.html").read_text()):
        assert "rank 1" in text and "broadcast" in text


LIGHTNING = """
import os, lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    def training_step(self, batch, _):
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
torch.manual_seed(0)
count = int(os.environ.get("WORLD_SIZE", 1))
rows = torch.utils.data.DataLoader(list(torch.randn(8, 4)), batch_size=8 // count)
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", devices=count, max_steps=1, **options).fit(Model(), rows)
"""


def test_lightning_reaches_its_step_another_way_under_ddp(here, shell):
    needs("lightning")
    (here / "train.py").write_text(LIGHTNING)
    assert shell("run", "-o", "a.h5", "train.py").returncode == 0
    assert shell("run", "-o", "b.h5", "train.py", python=ranks.torchrun(2), **LOOPBACK).returncode == 0
    result = divergence.diff("a.h5", "b.h5")
    assert (result.verdict, result.coverage) == ("rounding", 1.0)


def test_more_ranks_than_the_process_may_open_files(trace, shell):
    limited = "bash", "-c", 'ulimit -Sn 16 && exec "$@"', "bash", sys.executable
    done = shell("diff", trace("fsdp", 4), trace("tensor", 4), python=limited)
    assert done.returncode == 0, done.stderr
