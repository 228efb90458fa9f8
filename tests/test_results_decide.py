"""For every workload, in both dtypes and at any step: a result that plain code shows to be far off never
gives exit status 0, even with one check of the layers silenced, and a healthy twin always does.
"""

import json
import os
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence.spec import Training as Steps
from tests.conftest import ROOT, needs
from tests.support import ranks, trainings, zoo
from tests.support.faults import faulty
from tests.support.silencing import silenced
from tests.support.trainings import Training
from tests.support.ways import record

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("DIVERGENCE_TEST_SEEDS", "5"))
CASES = pytest.mark.parametrize(
    ("bfloat16", "seed"), [(half, seed) for half in (False, True) for seed in range(SEEDS)]
)
GROSS = 0.25
# What a layer does to its result, and to the gradient that comes back.
FACTORS = [(1.3, 1.3), (-1.0, -1.0), (1.0, 0.0), (1.0, -1.0), (1.0, 1.5)]
FORWARD_FACTORS = FACTORS[:2]


def apart(a, b):
    """The widest relative distance between two lists of results, each a list of arrays or tensors."""

    def flat(parts):
        return np.concatenate([np.ravel(part.float() if torch.is_tensor(part) else part) for part in parts])

    gaps = (
        (np.linalg.norm(x - y), min(np.linalg.norm(x), np.linalg.norm(y)))
        for x, y in zip(map(flat, a), map(flat, b))
    )
    return max(distance / (norm or distance or 1) for distance, norm in gaps)


def require(healthy, broken, plain_gap, *checks):
    """`healthy` and `broken` each give a result."""
    result = healthy()
    assert result.exit_status == 0, (result.findings, result.unchecked)
    assert plain_gap > GROSS, "the fault is not gross"
    for check in (None, *checks):
        with silenced(check):
            assert broken().exit_status != 0, f"with {check} silenced"


class Spoils(nn.Module):
    """From its call number `first` on, wherever `strikes()`. A comparison resets its count after a pass."""

    def __init__(self, factors, first, strikes):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self._factors, self._first, self._strikes = factors, first, strikes

    def forward(self, x):
        is_due = (self.calls >= self._first) & self._strikes()
        forward, backward = (torch.where(is_due, factor, 1.0) for factor in self._factors)
        self.calls += self.training
        return x * backward + (x * (forward - backward)).detach()


def network(seed, factors=(1.0, 1.0), first=0, strikes=faulty):
    torch.manual_seed(seed)
    act = random.Random(seed).choice([nn.ReLU, nn.GELU, nn.Tanh])
    body = {"a": nn.Conv1d(8, 16, 3), "act": act(), "middle": Spoils(factors, first, strikes)}
    return zoo.chain(**body, b=nn.Conv1d(16, 8, 3, bias=False)), torch.randn(4, 8, 24)


def plain(model, x, bfloat16, steps=1):
    """The outputs and the first layer's gradient at the last of some steps of plain training."""
    optimizer, target = (
        torch.optim.SGD(model.train().parameters(), 0.01),
        torch.rand(4, 8, 20, generator=torch.manual_seed(0)),
    )
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            outputs = model(x)
        F.mse_loss(outputs.float(), target).backward()
        optimizer.step()
    return [[outputs.detach()], [model.a.weight.grad]]


def plain_gap(seed, factors, bfloat16, first=0):
    right, wrong = (network(seed, each, first, lambda: True) for each in ((1.0, 1.0), factors))
    return apart(plain(*right, bfloat16, first + 1), plain(*wrong, bfloat16, first + 1))


def sides(bfloat16, other="onednn=off"):
    first = "cpu+autocast=bfloat16" if bfloat16 else "cpu"
    return first, f"{first}+{other}"


def drawn(seed, bfloat16, factors=FACTORS, last_step=6):
    return factors[(seed + bfloat16) % len(factors)], random.Random(f"{seed} {bfloat16}").randint(
        0, last_step
    )


@CASES
def test_one_model(seed, bfloat16):
    factors, first = drawn(seed, bfloat16)
    job = {
        "devices": sides(bfloat16),
        "train": True,
        "steps": Steps(first + 1, ("sgd", "adam")[seed % 2], lr=0.003),
    }
    healthy, broken = (
        partial(divergence.compare, *network(seed, each, first), **job) for each in ((1.0, 1.0), factors)
    )
    require(
        healthy, broken, plain_gap(seed, factors, bfloat16, first), "replay", "set-up", "totals", "optimizer"
    )


@CASES
def test_one_model_on_two_machines(seed, bfloat16, tmp_path):
    factors, first = drawn(seed, bfloat16)
    job = {
        "train": True,
        "steps": Steps(first + 1, ("adam", "sgd")[seed % 2], lr=0.003),
        "light": seed % 3 == 0,
    }
    for name, side, each in (("a", 0, factors), ("healthy", 1, (1.0, 1.0)), ("broken", 1, factors)):
        record(tmp_path / f"{name}.h5", *network(seed, each, first), sides(bfloat16)[side], **job)
    healthy, broken = (
        partial(divergence.diff, tmp_path / "a.h5", tmp_path / f"{name}.h5") for name in ("healthy", "broken")
    )
    require(healthy, broken, plain_gap(seed, factors, bfloat16, first), "growth", "set-up", "optimizer")


@CASES
def test_two_models(seed, bfloat16):
    factors = drawn(seed, bfloat16)[0]

    def against_a_port(factors):
        port = nn.Sequential(*network(seed, factors)[0].children())
        return divergence.compare(*network(seed), other=port, devices=sides(bfloat16))

    require(
        partial(against_a_port, (1.0, 1.0)),
        partial(against_a_port, factors),
        plain_gap(seed, factors, bfloat16),
        "pairs",
    )


@CASES
def test_compiled(seed, bfloat16):
    factors, first = drawn(seed, bfloat16, last_step=2)

    def compiled(factors):
        torch.compiler.reset()
        model, x = network(seed, factors, first, torch.compiler.is_compiling)
        return divergence.compare(
            model, x, devices=sides(bfloat16, "compile=aot_eager"), train=True, steps=first + 1
        )

    require(
        partial(compiled, (1.0, 1.0)),
        partial(compiled, factors),
        plain_gap(seed, factors, bfloat16, first),
        "replay",
    )


@CASES
def test_onnx(seed, bfloat16, tmp_path):
    needs("onnx", "onnxruntime")
    factors = drawn(seed, bfloat16, FORWARD_FACTORS)[0]
    for name, each in (("healthy", (1.0, 1.0)), ("broken", factors)):
        model, x = network(seed)
        model.middle = zoo.Net(lambda self, x, factor=each[0]: x * factor)
        torch.onnx.export(model.eval(), (x,), tmp_path / f"{name}.onnx", dynamo=False)
    devices = sides(bfloat16)[0], "cpu"
    healthy, broken = (
        partial(divergence.compare, *network(seed), other=tmp_path / f"{name}.onnx", devices=devices)
        for name in ("healthy", "broken")
    )
    require(healthy, broken, plain_gap(seed, factors, bfloat16), "pairs")


@CASES
def test_keras(seed, bfloat16, tmp_path):
    needs("keras")
    import keras

    factors, first = drawn(seed, bfloat16)
    x, y = (
        np.random.default_rng(seed).normal(size=(8 * (first + 1), size)).astype("float32") for size in (12, 6)
    )

    def fitted(factors, path=None):
        """Each step's predictions, and its move of the first layer's weights."""
        now, results = [1.0, 1.0], []
        keras.utils.set_random_seed(seed)
        policy = "mixed_bfloat16" if bfloat16 else "float32"
        spoils = keras.layers.Lambda(
            lambda h: h * now[1] + keras.ops.stop_gradient(h * (now[0] - now[1])), dtype=policy, name="middle"
        )
        dense = [
            keras.layers.Dense(size, act, dtype=policy, name=name)
            for name, size, act in (("a", 32, "tanh"), ("b", 6, None))
        ]
        model = keras.Sequential([keras.Input((12,)), dense[0], spoils, dense[1]], name="net")
        model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        with divergence.record(path) if path else nullcontext():
            for step in range(first + 1):
                now[:] = factors if step == first else now
                rows, before = slice(8 * step, 8 * step + 8), dense[0].get_weights()[0]
                predictions = model.predict_on_batch(x[rows]).astype("float32")
                model.train_on_batch(x[rows], y[rows])
                results += [[predictions], [dense[0].get_weights()[0] - before]]
        return results

    for name, each in (("a", (1.0, 1.0)), ("healthy", (1.0, 1.0)), ("broken", factors)):
        fitted(each, tmp_path / f"{name}.h5")
    healthy, broken = (
        partial(divergence.diff, tmp_path / "a.h5", tmp_path / f"{name}.h5") for name in ("healthy", "broken")
    )
    require(healthy, broken, apart(fitted((1.0, 1.0)), fitted(factors)), "growth", "set-up", "script")


@CASES
def test_generation(seed, bfloat16):
    needs("transformers")
    from tests.support import language

    (factor, _), first = drawn(seed, bfloat16, FORWARD_FACTORS, last_step=11)

    def decoder(factor, strikes=faulty):
        """The fault is in the last norm, at the token that is made at step `first`."""
        model, prompt = language.llama()
        length, now = prompt["input_ids"].shape[1] + first, {}

        def note_length(_, args, kwargs):
            mask = kwargs.get("attention_mask")
            now["length"] = length if mask is None else mask.shape[-1]

        model.register_forward_pre_hook(note_length, with_kwargs=True)
        model.model.norm.register_forward_hook(
            lambda _, args, h: h * factor if strikes() and now["length"] == length else h
        )
        return model, prompt

    def logits(factor):
        model, prompt = decoder(factor, lambda: True)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            made = model.generate(
                **prompt,
                max_new_tokens=first + 1,
                min_new_tokens=first + 1,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return [[made.logits[first]]]

    def generated(factor):
        return divergence.compare(
            *decoder(factor), devices=sides(bfloat16, "onednn=off+sdpa=math"), generate=12, allow=["tie"]
        )

    require(
        partial(generated, 1.0),
        partial(generated, factor),
        apart(logits(1.0), logits(factor)),
        "replay",
        "set-up",
    )


def script_case(seed, bfloat16, bodies):
    choose = random.Random(f"{seed} {bfloat16} {bodies}")
    first = choose.choice([0, 1, 2, 3, 5, 17, 40])
    training = Training(
        choose.choice(bodies),
        choose.choice(["sgd", "adam"]),
        choose.choice(list(trainings.LOSSES)),
        bfloat16,
        first + 3,
        seed=seed,
    )
    faults = [*trainings.LAYER_FAULTS, *trainings.LOOP_FAULTS]
    right = training.run(None, False)
    for fault in choose.sample(faults, len(faults)):
        wrong = training.run(None, False, fault, first)
        gap = max(apart(list(a.values()), list(b.values())) for a, b in zip(right, wrong))
        if gap > GROSS:
            return training, fault, first, gap
    raise AssertionError("no fault is gross")


@pytest.mark.parametrize(
    ("bfloat16", "seed"), [(half, seed) for half in (False, True) for seed in range(3 * SEEDS)]
)
def test_scripts(seed, bfloat16, tmp_path):
    training, fault, first, gap = script_case(
        seed, bfloat16, ["relu", "pool", "smooth", "attention", "recurrent"]
    )
    for name, other_kernels, each in (("a", False, None), ("healthy", True, None), ("broken", True, fault)):
        training.run(tmp_path / f"{name}.h5", other_kernels, each, first)
    healthy, broken = (
        partial(divergence.diff, tmp_path / "a.h5", tmp_path / f"{name}.h5") for name in ("healthy", "broken")
    )
    require(healthy, broken, gap, "growth", "set-up", "script", "optimizer")


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_ranks(bfloat16, tmp_path):
    cases = [script_case(seed, bfloat16, ["smooth", "attention", "recurrent"]) for seed in range(SEEDS)]
    runs = [
        [asdict(training), ("ddp", "fsdp")[seed % 2], str(tmp_path / f"{name}{seed}.h5"), each, first]
        for seed, (training, fault, first, _) in enumerate(cases)
        for name, each in (("healthy", None), ("broken", fault))
    ]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*ranks.torchrun(2), trainings.__file__, json.dumps(runs)],
        capture_output=True,
        text=True,
        env=variables,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for seed, (training, _, _, gap) in enumerate(cases):
        training.run(alone := tmp_path / f"alone{seed}.h5", False)
        healthy, broken = (
            partial(divergence.diff, alone, tmp_path / f"{name}{seed}.h5") for name in ("healthy", "broken")
        )
        require(healthy, broken, gap, "growth", "set-up", "script", "optimizer", "ranks")
