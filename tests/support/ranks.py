"""Trainings on one process and on several. Under torchrun, `ranks.py FOLDER NAME...` records each NAME."""

import json
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import divergence

ROWS, LENGTH, WIDTH, WORDS = 8, 12, 16, 37  # the words do not divide evenly among any ranks


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Centre(nn.Module):
    """Subtracts a running mean, which the ranks should reduce."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.reduce = lambda mean: None

    def forward(self, x):
        centred, mean = x - self.mean, x.detach().mean((0, 1))
        self.reduce(mean)
        self.mean = 0.5 * (self.mean + mean)
        return centred


class Swapped(Mlp):
    """Takes its hidden values for two halves, which a shard of them is not."""

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(torch.cat([self.act(gate) * value, value], -1))


class Flipped(Mlp):
    """Reverses its hidden values, which reversing each shard does not do."""

    def forward(self, x):
        return self.down(self.act(self.up(x)).flip(-1))


class Logged(nn.Module):
    def forward(self, x):
        self.last_mean = x.detach().mean()
        return x


class Lars(torch.optim.Optimizer):
    def __init__(self, parameters, lr, foreach, prepare):
        super().__init__(parameters, {"lr": lr})
        self.prepare = prepare

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            weight, gradient = self.prepare(p)
            weight -= 0.01 * weight.norm() / gradient.norm() * gradient


def _lars_operands(job, p):
    if job.fault == "reduced in the optimizer":
        dist.all_reduce(p.grad, dist.ReduceOp.AVG)
    return (p.to_local(), p.grad.to_local()) if job.fault == "own trust ratio" else (p, p.grad)


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        stats = {"batch norm": nn.BatchNorm1d(LENGTH), "centred": Centre(), "logged": Logged()}
        self.stats = stats.get(kind, nn.Identity())
        self.layers = nn.Sequential(Block(), Block())
        if kind in ("halves", "flipped"):
            self.layers[1].mlp = Swapped() if kind == "halves" else Flipped()
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.head(self.layers(self.stats(self.embed(ids))))


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


@dataclass(frozen=True)
class Job:
    """What one process would do, then how ranks share it, then what they get wrong."""

    model: str = "net"
    steps: int = 3
    adam: bool = False
    lars: bool = False
    padded: bool = False  # the first row ends early
    clip: bool = False
    accumulate: int = 1
    masked: bool = False  # the first rows have fewer targets
    summed_loss: bool = False
    validate: bool = False
    bfloat16: bool = False
    light: bool = False
    layout: str = ""
    rows: str = "blocks"
    fault: str = ""

    @property
    def alone(self):
        return replace(self, layout="", rows="blocks", fault="")


def _split_tensors(model, mesh, job):
    if job.model == "llama":
        columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
        plan = {name: ColwiseParallel() for name in columns}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in model.model.layers:
            parallelize_module(layer, mesh, plan)
    elif "sequence" in job.layout:
        parallelize_module(
            model.embed, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        )
        parallelize_module(
            model.head, mesh, ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        )
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        for block in model.layers:
            plan = {"mlp.up": ColwiseParallel(), "mlp.down": RowwiseParallel(output_layouts=Shard(1))}
            parallelize_module(block, mesh, {"norm": SequenceParallel(), "mlp": gather, **plan})
    else:
        for number, block in enumerate(model.layers):
            output = Partial() if job.fault == "no forward reduction" and number else Replicate()
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel(output_layouts=output)}
            parallelize_module(block.mlp, mesh, plan)
    mlp = None if job.model == "llama" else model.layers[1].mlp
    if job.fault == "two forward reductions":
        mlp.down.register_forward_hook(lambda _, __, y: dist.nn.all_reduce(y + 0))
    if job.fault == "no backward reduction":
        mlp.up.register_forward_pre_hook(lambda _, x: _AsReplica.apply(x[0], mesh), prepend=True)


class _AsReplica(torch.autograd.Function):
    @staticmethod
    def forward(_, x, mesh):
        return DTensor.from_local(x, mesh, [Replicate()], run_check=False)

    @staticmethod
    def backward(_, gradient):
        return gradient.to_local(), None


def _shard_fully(model, mesh, job):
    layers = model.model.layers if job.model == "llama" else model.layers
    narrow = job.fault == "narrow reduction"
    policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if narrow else None)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    summing = (*layers, model) if job.summed_loss != (job.fault == "all summed") else ()
    for module in [layers[0]] if job.fault == "one summed" else summing:
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(1.0)


def _distribute(model, job):
    """Gives the model to call, how many ranks share the batch, and this one's place among them."""
    size, rank = dist.get_world_size(), dist.get_rank()
    if "checkpointed" in job.layout:
        model.layers[0] = checkpoint_wrapper(model.layers[0])
    if job.layout in ("fsdp and tensor", "hybrid"):
        mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        if job.layout == "hybrid":
            _shard_fully(model, mesh, job)
            return model, size, rank
        _split_tensors(model, mesh["inner"], job)
        _shard_fully(model, mesh["outer"], job)
        return model, size // 2, rank // 2
    mesh = dist.init_device_mesh("cpu", (size,))
    if "tensor" in job.layout:
        _split_tensors(model, mesh, job)
        return (model, size, rank) if job.fault == "other rows" else (model, 1, 0)
    if job.layout == "sliced by hand":
        for mlp in (block.mlp for block in model.layers):
            mlp.up.weight.data, mlp.up.bias.data = (p.data.chunk(size)[rank] for p in mlp.up.parameters())
            mlp.down.weight.data = mlp.down.weight.data.chunk(size, 1)[rank]
            mlp.register_forward_hook(lambda _, __, y: dist.nn.all_reduce(y))
        return model, 1, 0
    if job.layout == "first fsdp":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif "fsdp" in job.layout:
        _shard_fully(model, mesh, job)
    elif job.layout in ("ddp", "zero"):
        model = DistributedDataParallel(model)
    return model, size, rank


def _own_rows(job, size, place):
    rows = torch.arange(ROWS)
    if job.rows == "turns":
        return rows[place::size]
    if job.rows == "uneven":
        return rows.tensor_split([5])[place]
    return {"blocks": rows, "reversed": rows.flip(0)}[job.rows].chunk(size)[
        0 if job.fault == "same rows" else place
    ]


def _loss(model, job, ids, targets):
    with torch.autocast("cpu", torch.bfloat16, enabled=job.bfloat16):
        if job.model == "llama":
            mask = (ids >= 0).long()
            return model(input_ids=ids.clamp(min=0), attention_mask=mask, labels=targets).loss
        reduction = "sum" if job.summed_loss else "mean"
        return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten(), reduction=reduction)


def _reduce_by_hand(model, job, step):
    for name, parameter in model.named_parameters():
        if job.fault == "head not reduced" and name.startswith("head"):
            continue
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if job.fault == "summed late" and step == 2 else dist.get_world_size()
        parameter.grad /= dist.get_world_size() if job.fault == "divided twice" else 1
        parameter.grad *= 1.05 if job.fault == "head too large" and name.startswith("head") else 1


def _clip(model, job):
    if job.fault == "own norm":
        norm = torch.nn.utils.get_total_norm([p.grad.to_local() for p in model.parameters()])
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm, foreach=False)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)


def train(job, path):
    """With no path, nothing is recorded. Gives the model."""
    rank = dist.get_rank() if job.layout else 0
    torch.manual_seed(rank if job.fault == "seeds" else 0)
    model = inner = llama() if job.model == "llama" else Net(job.model)
    if job.fault == "one rank's layer" and rank == 1:
        model.layers[1].mlp.act.approximate = "tanh"
    if job.model == "centred" and job.layout and not job.fault:
        model.stats.reduce = partial(dist.all_reduce, op=dist.ReduceOp.AVG)
    model, size, place = _distribute(model, job) if job.layout else (model, 1, 0)
    rate = (1e-3 if job.adam or job.summed_loss else 0.1) * (2 if job.fault == "rates" and rank else 1)
    kind = torch.optim.AdamW if job.adam else torch.optim.SGD
    kind = partial(Lars, prepare=partial(_lars_operands, job)) if job.lars else kind
    if job.layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, lr=rate, foreach=False)
    else:
        optimizer = kind(model.parameters(), lr=rate, foreach=False)
    data, rows = torch.Generator().manual_seed(1), _own_rows(job, size, place)
    with divergence.record(path, steps=job.steps, light=job.light) if path else nullcontext():
        for step in range(job.steps):
            if job.fault != "no zero_grad":
                optimizer.zero_grad()
            for part in range(job.accumulate):
                ids, targets = torch.randint(WORDS, (2, ROWS, LENGTH), generator=data)
                targets[:2, : LENGTH // 2 * job.masked] = -100
                ids[0, LENGTH - 3 * job.padded :] = -1
                waits = job.layout == "ddp" and part < job.accumulate - 1
                with model.no_sync() if waits else nullcontext():
                    _loss(model, job, ids[rows], targets[rows]).backward()
            if job.layout == "by hand":
                _reduce_by_hand(model, job, step)
            if job.clip:
                _clip(model, job)
            optimizer.step()
            if job.fault == "shrinks the head":
                inner.head.weight.data *= 0.999
            if job.fault == "late slip" and step == 1:
                inner.layers[0].mlp.act.forward = lambda x: F.gelu(x) * 1.005
            if job.validate and (rank == 0 or job.rows == "turns"):
                with torch.no_grad():
                    inner(ids.roll(rank, 1))
    return inner


def footprint(job, path):
    """How many collectives a training takes, and this rank's weights after it."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    weights = [p.to_local() if isinstance(p, DTensor) else p for p in train(job, path).parameters()]
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    return {"collectives": collectives, "weights": [weight.tolist() for weight in weights]}


def torchrun(count):
    """The start of a command that launches ranks on this machine alone."""
    options = [f"--nproc-per-node={count}", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


LLAMA = Job("llama", steps=5, adam=True)
HEALTHY = {
    "ddp": Job(layout="ddp"),
    "fsdp": Job(layout="fsdp"),
    "tensor": Job(layout="tensor"),
    "sequence": Job(layout="tensor and sequence"),
    "by-hand": Job(layout="by hand"),
    "zero": Job(layout="zero"),
    "checkpointed": Job(layout="checkpointed fsdp"),
    "turns": Job(layout="fsdp", rows="turns"),
    "reversed": Job(layout="ddp", rows="reversed", steps=1),
    "light": Job(layout="fsdp", light=True),
    "light-tensor": Job(layout="tensor", light=True),
    "clipped": Job(layout="fsdp", adam=True, clip=True),
    "accumulated": Job(layout="ddp", accumulate=2),
    "summed-loss": Job(layout="fsdp", summed_loss=True),
    "validated": Job(layout="ddp", validate=True),
    "centred": Job("centred", layout="ddp"),
    "logged": Job("logged", layout="ddp"),
    "lars": Job(layout="fsdp", lars=True),
    "reduced-in-optimizer": Job(layout="nothing reduces", lars=True, fault="reduced in the optimizer"),
    "bfloat16": Job(layout="tensor", bfloat16=True),
    "llama-fsdp": replace(LLAMA, layout="fsdp"),
    "llama-tensor": replace(LLAMA, layout="tensor"),
}
ON_FOUR = {
    "hybrid": Job(layout="hybrid"),
    "two-ways": Job(layout="fsdp and tensor"),
    "light-two-ways": Job(layout="fsdp and tensor", light=True),
}
FAULTY = {
    "one-summed": Job(layout="fsdp", fault="one summed"),
    "light-summed": Job(layout="fsdp", fault="one summed", light=True),
    "all-summed": Job(layout="fsdp", fault="all summed", adam=True),
    "narrow": Job(layout="fsdp", fault="narrow reduction"),
    "own-norm": Job(layout="fsdp", fault="own norm", clip=True, steps=1),
    "no-forward": Job(layout="tensor", fault="no forward reduction"),
    "light-no-forward": Job(layout="tensor", fault="no forward reduction", light=True),
    "bfloat16-no-forward": Job(layout="tensor", fault="no forward reduction", bfloat16=True),
    "two-forward": Job(layout="tensor", fault="two forward reductions"),
    "no-backward": Job(layout="tensor", fault="no backward reduction"),
    "unwrapped": Job(layout="nothing reduces"),
    "head-not-reduced": Job(layout="by hand", fault="head not reduced"),
    "head-too-large": Job(layout="by hand", fault="head too large"),
    "divided-twice": Job(layout="by hand", fault="divided twice"),
    "summed-late": Job(layout="by hand", fault="summed late"),
    "seeds": Job(layout="by hand", fault="seeds"),
    "rates": Job(layout="ddp", fault="rates"),
    "same-rows": Job(layout="ddp", fault="same rows"),
    "one-layer": Job(layout="ddp", fault="one rank's layer"),
    "batch-norm": Job("batch norm", layout="ddp"),
    "not-centred": Job("centred", layout="ddp", fault="no reduction"),
    "own-trust-ratio": Job(layout="fsdp", lars=True, fault="own trust ratio"),
    "halves": Job("halves", layout="tensor"),
    "flipped": Job("flipped", layout="tensor", bfloat16=True),
    "shrunk": Job(layout="ddp", adam=True, fault="shrinks the head"),
    "late-slip": Job(layout="tensor", fault="late slip"),
    "other-rows": Job(layout="tensor", fault="other rows"),
    "llama-masked": replace(LLAMA, layout="fsdp", masked=True, steps=1),
    "llama-no-zero-grad": replace(LLAMA, layout="ddp", padded=True, fault="no zero_grad", steps=2),
    "masked": Job(layout="ddp", masked=True),
    "uneven": Job(layout="ddp", rows="uneven"),
}
PARTLY_READ = {
    "all-validate": Job(layout="ddp", validate=True, rows="turns"),
    "reversed-later": Job(layout="ddp", rows="reversed"),
    "llama-padded": replace(LLAMA, layout="ddp", padded=True, steps=2),
}
UNREADABLE = {"sliced": Job(layout="sliced by hand"), "first-fsdp": Job(layout="first fsdp")}
WEIGHED = ("ddp", "fsdp", "tensor", "sequence", "clipped")  # these also run unrecorded
JOBS = HEALTHY | ON_FOUR | FAULTY | PARTLY_READ | UNREADABLE

if __name__ == "__main__":
    import torch.distributed.nn

    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        trace = Path(sys.argv[1]) / f"{name}.h5"
        footprints = [footprint(JOBS[name], path) for path in [trace, *([None] if name in WEIGHED else [])]]
        trace.with_suffix(f".{dist.get_rank()}.json").write_text(json.dumps(footprints))
    dist.destroy_process_group()
