"""`compare --against` the tensors that another runtime saved."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import divergence
from divergence.errors import DivergenceError


def blocks():
    torch.manual_seed(0)
    layers = (
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(3)
    )
    return nn.Sequential(*layers), torch.randn(2, 5, 32)


def convolutions():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 8 * 8, 10),
    )
    return nn.Sequential(*layers), torch.randn(2, 3, 12, 12)


@torch.no_grad()
def dumped(build=blocks, change=None, dtype=torch.float32, keep=lambda name: True):
    """What a port would save, under names that say nothing and in the reverse order."""
    model, x = build()
    port, found = copy.deepcopy(model), {}
    if change:
        change(port)
    for name, layer in port.to(dtype).named_modules():
        if not list(layer.children()) and keep(name):
            layer.register_forward_hook(lambda _, given, y: found.update({f"t{99 - len(found)}": y.clone()}))
    port(x.to(dtype))
    return found


def against(tensors, build=blocks, **options):
    torch.save(tensors, "dump.pt")
    return divergence.compare(*build(), against="dump.pt", **options)


def layers(result):
    return [found.layer for found in result.findings]


def as_folder(tensors, folder):
    (folder / "my dump" / "inner").mkdir(parents=True)
    (folder / "my dump" / "._t99.npy").write_bytes(b"\0\5\26\7")
    for name, tensor in tensors.items():
        np.save(folder / "my dump" / "inner" / name, np.asfortranarray(tensor.numpy().astype(">f8")))
    return "my dump"


def as_npz(tensors, folder):
    np.savez_compressed("dump.npz", *(tensor.numpy() for tensor in tensors.values()))
    return "dump.npz"


def as_safetensors(tensors, folder):
    safetensors.torch.save_file(tensors, "dump.safetensors")
    return "dump.safetensors"


def as_nested_dict(tensors, folder):
    torch.save(
        {"version": 3, "tokens": ["a"], "layers": [{"out": each} for each in tensors.values()]}, "dump.pt"
    )
    return "dump.pt"


def other_epsilon(port):
    port[1][0].eps = 1e-3


@pytest.mark.parametrize("save", [as_folder, as_npz, as_safetensors, as_nested_dict])
def test_every_way_of_saving_gives_the_same_result(here, save):
    result = divergence.compare(*blocks(), against=save(dumped(change=other_epsilon), here))
    assert layers(result) == ["1.0"] and result.findings[0].confirmed


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_widened", [False, True])
def test_a_dump_is_held_to_its_own_dtype(here, dtype, is_widened):
    def saved(change=None):
        return {
            name: t.float() if is_widened else t for name, t in dumped(change=change, dtype=dtype).items()
        }

    assert against(saved()).exit_status == 0
    assert layers(against(saved(lambda port: port[1][1].weight.mul_(1.2)))) == ["1.1"]


def test_each_fault_is_found_alone_with_its_tensor(here):
    def two_faults(port):
        port[0][2], port[2][3].bias = nn.SiLU(), None

    found = against(dumped(change=two_faults)).findings
    assert [(each.layer, each.counterpart) for each in found] == [("0.2", "t97"), ("2.3", "t88")]


@pytest.mark.parametrize(
    ("build", "arrange"),
    [
        (blocks, lambda t: t.transpose(0, 1)),
        (blocks, lambda t: t.reshape(10, -1).T),
        (blocks, lambda t: t.flatten()),
        (blocks, lambda t: t.reshape(2, 5, 4, -1).transpose(1, 2)),
        (convolutions, lambda t: t.permute(0, 2, 3, 1) if t.dim() == 4 else t),
    ],
)
def test_any_layout_pairs(here, build, arrange):
    result = against({name: arrange(tensor).contiguous() for name, tensor in dumped(build).items()}, build)
    assert result.exit_status == 0 and len(result.pairing) >= 5


def test_a_sparse_dump_gives_a_stretch_and_what_to_dump_next(here):
    (found,) = against(dumped(change=other_epsilon, keep=lambda name: name.endswith(".3"))).findings
    assert (found.layer, found.stretch, found.confirmed) == ("1.3", ["1.0", "1.1", "1.2"], False)


def test_inner_values_that_the_model_lacks_are_no_fault(here):
    tensors = dumped()
    inner = {
        "before the bias": tensors["t98"] - blocks()[0][0][1].bias.detach(),
        "shape": torch.tensor([2, 5]),
    }
    assert against(tensors | inner).exit_status == 0


def test_the_batch_may_be_in_the_dump(here):
    def with_another_batch():
        return blocks()[0], torch.ones(3, 7, 32).cumsum(2).sin()

    tensors = dumped(with_another_batch) | {"inp": with_another_batch()[1]}
    torch.save(tensors, "dump.pt")
    torch.save(blocks()[0], "model.pt")
    result = divergence.compare("model.pt", against="dump.pt")
    assert result.exit_status == 0 and "inp" in result.header.batch


@pytest.mark.parametrize(
    "tensors",
    [
        lambda: {name: torch.randn_like(tensor) for name, tensor in dumped().items()},
        lambda: dumped(keep=lambda name: not name.startswith("2")),
        lambda: {"x": blocks()[1]},
        lambda: {name: tensor * torch.nan for name, tensor in dumped().items()},
    ],
)
def test_a_dump_that_matches_nothing_or_lacks_the_output_is_no_agreement(here, tensors):
    result = against(tensors())
    assert result.exit_status != 0 and not any(found.confirmed for found in result.findings)


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_code_from_a_dump_runs(here):
    (here / "dump.pkl").write_bytes(pickle.dumps({"x": Payload()}))
    np.save("objects.npy", np.array([Payload()]))
    for name in ("dump.pkl", "objects.npy"):
        with pytest.raises(DivergenceError):
            divergence.compare(*blocks(), against=name)
    assert not (here / "ran").exists()


def test_a_port_that_takes_a_step_more_at_its_end_is_no_agreement(here):
    tensors = dumped()
    assert against(tensors | {"output": tensors["t88"].softmax(-1)}).verdict == "inconclusive"
    assert against(tensors | {"probabilities": tensors["t88"].softmax(-1)}).exit_status == 0


def test_a_port_that_turns_to_nan_is_placed_in_a_stretch(here):
    (found,) = against(dumped(change=lambda port: port[1][1].bias.fill_(torch.nan))).findings
    assert "NaN" in found.detail and found.stretch[0] == "1.1"


def test_a_port_under_autocast_agrees_with_the_model_under_autocast(here):
    with torch.autocast("cpu", torch.bfloat16):
        output = dumped()["t88"]
    tensors = {"output": output.float() + 1e-4 * torch.rand(output.shape)}
    assert against(tensors).exit_status == 1
    assert against(tensors, device="cpu+autocast=bfloat16").exit_status == 0
