"""A batch as people save it is the same batch as a clean one."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from divergence.sides.loading.code import CodeReference, resolve
from divergence.sides.torch import loaders
from divergence.spec import Source

FILE = "C:lot é+1.dat"
LABELS = torch.tensor([0, 1, 2, 3])


def numpy(save, *args, **kwargs):
    with open(FILE, "wb") as file:
        save(file, *args, **kwargs)


SAVED = {
    "tensor": (lambda x: torch.save(x, FILE), None),
    "needs a gradient": (lambda x: torch.save(x.clone().requires_grad_(), FILE), None),
    "tuple": (lambda x: torch.save((x,), FILE), None),
    "list": (lambda x: torch.save([x], FILE), None),
    "dict": (lambda x: torch.save({"x": x}, FILE), None),
    "dict by another name": (lambda x: torch.save({"image": x}, FILE), "only argument"),
    "pair": (lambda x: torch.save((x, LABELS), FILE), "labels"),
    "DataLoader's pair": (lambda x: torch.save([x, LABELS], FILE), "labels"),
    "dict with labels": (lambda x: torch.save({"image": x, "label": LABELS}, FILE), "labels"),
    "array in a .pt": (lambda x: torch.save(x.numpy(), FILE), None),
    "npy": (lambda x: numpy(np.save, x.numpy()), None),
    "float64": (lambda x: numpy(np.save, x.double().numpy()), "float64 values were converted to float32"),
    "Fortran": (lambda x: numpy(np.save, np.asfortranarray(x.numpy())), "Fortran"),
    "big-endian": (lambda x: numpy(np.save, x.numpy().astype(">f4")), "big-endian"),
    "npz": (lambda x: numpy(np.savez_compressed, x.numpy()), None),
    "npz with labels": (lambda x: numpy(np.savez, x=x.numpy(), y=LABELS.int().numpy()), "labels"),
    "safetensors": (lambda x: safetensors.torch.save_file({"x": x}, FILE), None),
}


def only_tensor(subject):
    (tensor,) = [*subject.batch[0], *subject.batch[1].values()]
    return tensor


@pytest.mark.parametrize("name", SAVED)
def test_each_form_gives_the_clean_batch(project, name):
    save, note = SAVED[name]
    save(project.x)
    subject = loaders.load(Source("train.py:Net", input=FILE))
    x = only_tensor(subject)
    assert torch.equal(x, project.x) and (x.dtype, x.stride()) == (torch.float32, project.x.stride())
    assert any(note in text for text in subject.notes) if note else not subject.notes
    if note == "labels":
        assert torch.equal(subject.targets, LABELS) and subject.targets.dtype == torch.int64


def test_a_missing_batch_dimension_is_added(project):
    torch.save((project.x[0], 3), "one.pt")
    subject = loaders.load(Source("train.py:Net", input="one.pt"))
    assert torch.equal(only_tensor(subject), project.x[:1]) and subject.targets.tolist() == [3]
    assert "The batch had no batch dimension, so one was added." in subject.notes


@pytest.mark.parametrize("dtype", ["int32", "uint16", "uint8", "float64"])
def test_ids_become_int64(here, dtype):
    torch.save(nn.Embedding(9, 2), "model.pt")
    np.save("ids.npy", np.array([[1, 8, 0]], dtype))
    subject = loaders.load(Source("model.pt", input="ids.npy"))
    assert only_tensor(subject).tolist() == [[1, 8, 0]]
    assert subject.notes == [f"The batch's {dtype} values were converted to int64."]


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_a_second_item_is_an_argument_if_the_model_runs_with_it(here):
    (here / "masked.py").write_text(f"from {__name__} import Masked\nmodel = Masked(3, 2)")
    torch.save((torch.ones(4, 3), torch.ones(4, 3)), "mask.pt")
    torch.save((torch.ones(4, 3), LABELS), "labels.pt")
    masked, labelled = (
        loaders.load(Source("masked.py:model", input=name)) for name in ("mask.pt", "labels.pt")
    )
    assert (len(masked.batch[0]), masked.targets) == (2, None)
    assert len(labelled.batch[0]) == 1 and torch.equal(labelled.targets, LABELS)


def test_a_wrong_batch_names_the_layer_and_both_shapes(project, refused):
    torch.save(torch.zeros(4, 5, 8, 8), "wrong.pt")
    message = refused("train.py:Net", "--input", "wrong.pt")
    assert "'stem'" in message and "(4, 5, 8, 8)" in message and "(4, 3, 3, 3)" in message


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": torch.ones(2), "b": torch.ones(2)}, "holds the keys a, b, but the model takes (x)"),
        (torch.zeros(0, 3), "holds no values"),
        ("text", "holds no values"),
        (nn.Linear(2, 2), "is a model, not data"),
    ],
)
def test_what_is_no_batch_is_explained(project, refused, value, words):
    torch.save(value, "wrong.pt")
    assert words in refused("train.py:Net", "--input", "wrong.pt")


def test_sequences_of_batches(project, here):
    subject = loaders.load(Source("train.py:Net"), need_batch=False)
    assert subject.batch is None
    xs, ys = torch.stack([project.x, -project.x]), torch.stack([LABELS, LABELS.flip(0)])
    torch.save(list(zip(xs, ys)), "pairs.pt")
    torch.save((xs, ys), "stacked.pt")
    np.savez("named.npz", x=xs.double().numpy(), y=ys.numpy())
    (here / "data.py").write_text(
        "import torch\nfrom torch.utils.data import DataLoader, TensorDataset\n"
        "def loader():\n"
        "    return DataLoader(TensorDataset(*(t.flatten(0, 1) for t in torch.load('stacked.pt'))), 4)\n"
    )
    for name in ("pairs.pt", "stacked.pt", "named.npz", "data.py:loader"):
        found = loaders.load_batches(name, subject)
        assert torch.equal(torch.stack([[*args, *kwargs.values()][0] for (args, kwargs), _ in found]), xs)
        assert torch.equal(torch.stack([targets for _, targets in found]), ys)


def test_training_takes_saved_batches_and_targets(project, verdict):
    np.save("xs.npy", torch.stack([project.x, -project.x]).numpy())
    np.save("y.npy", LABELS.numpy().astype(">i4"))
    assert torch.equal(loaders.load_targets("y.npy"), LABELS)
    words = ["--steps", "3", "--batches", "xs.npy", "--targets", "y.npy"]
    status, report = verdict("compare", "train.py:Net", "--devices", "cpu,cpu", *words)
    assert (status, report["verdict"]) == (0, "identical")


def test_a_drives_colon_does_not_make_a_reference():
    assert CodeReference.parse(r"C:\models\net.pt") is None and CodeReference.parse("C:net.pt") is None
    assert CodeReference.parse(r"C:\my models\net.py:Net") == CodeReference(r"C:\my models\net.py", "Net")
    assert CodeReference.parse(r"C:\models\net.py") == CodeReference(r"C:\models\net.py")


def test_a_tensor_that_asks_for_a_gradient_still_does(here):
    (here / "net.py").write_text(
        "import torch\nmodel = torch.nn.Bilinear(3, 3, 2)\n"
        "def batch():\n    return torch.ones(4, 3), 2 * torch.ones(4, 3, requires_grad=True)\n"
        "def pair():\n    return model, batch()\n"
    )
    model, given = resolve("net.py:pair")()
    torch.save(given, "batch.pt")
    torch.save([given], "batches.pt")
    torch.save([tensor.double() for tensor in given], "double.pt")
    inputs = ("net.py:batch", "batch.pt", "double.pt")
    subjects = [loaders.load(Source("net.py:model", input=name)) for name in inputs]
    subjects.append(loaders.load(Source("net.py:pair")))
    with torch.no_grad():
        subjects += [
            loaders.from_objects(model, given),
            loaders.load(Source("net.py:model", input="double.pt")),
        ]
    batches = [subject.batch for subject in subjects] + [
        loaders.load_batches("batches.pt", subjects[0])[0][0]
    ]
    for (first, second), _ in batches:
        assert (first.requires_grad, second.requires_grad, second.is_leaf) == (False, True, True)
        assert second is not given[1]
