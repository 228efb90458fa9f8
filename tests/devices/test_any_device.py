"""What second devices brought out, and needs none to be tested."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import divergence
from divergence import cli
from divergence.spec import Training
from tests.conftest import needs
from tests.support import zoo
from tests.support.faults import PAIR, planted, scaled
from tests.support.ways import WAYS, compared, record


def classifier():
    torch.manual_seed(0)
    return zoo.chain(a=nn.Linear(8, 16), act=nn.Tanh(), head=nn.Linear(16, 5)), torch.randn(12, 8)


def in_the_loss(result):
    return [(f.tensor, f.phase, f.op.name, f.side, f.confirmed) for f in result.findings[:1]]


LOSS_OPS = pytest.mark.parametrize(
    ("op", "phase"), [("_log_softmax", "forward"), ("nll_loss_backward", "backward")]
)


@LOSS_OPS
@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_op_in_the_loss_is_named(tmp_path, way, op, phase):
    with planted(op, scaled(1.002)):
        result = compared(way, tmp_path, classifier(), train=True, steps=Training(2, loss="cross_entropy"))
    assert in_the_loss(result) == [("the loss", phase, op, 1, True)]


@LOSS_OPS
@pytest.mark.parametrize(("kernels", "is_found"), [((True, False), True), ((False, False), False)])
def test_in_a_script_too_unless_both_sides_share_it(tmp_path, op, phase, kernels, is_found):
    for name, enabled in zip("ab", kernels):
        model, x = classifier()
        with (
            planted(op, scaled(1.002)),
            torch.backends.mkldnn.flags(enabled, allow_tf32=None),
            divergence.record(tmp_path / name),
        ):
            F.cross_entropy(model(x), torch.arange(12) % 5).backward()
    assert (
        in_the_loss(divergence.diff(tmp_path / "a", tmp_path / "b"))
        == [("the loss", phase, op, 1, True)] * is_found
    )


@pytest.mark.parametrize("op", ["asin", "erf", "log2", "sinh"])
def test_a_wrong_elementary_function_is_confirmed_by_numpy(op):
    with planted(op, scaled(1.001)):
        result = divergence.compare(
            *zoo.around(lambda self, x: getattr(torch, op)(x.sigmoid())), devices=PAIR
        )
    assert [(f.op.name, f.confirmed) for f in result.findings[:1]] == [(op, True)]


@pytest.mark.parametrize(("factor", "count"), [(1.0, 0), (1.001, 1)])
def test_a_large_resize_may_round_its_coordinates(tmp_path, factor, count):
    resize = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    with planted("upsample_bilinear2d", scaled(factor)):
        result = record(
            tmp_path / "a.h5", resize, torch.randn(1, 1, 512, 512), "cpu+onednn=off", backward=False
        )
    assert len(result.findings) == count


@pytest.mark.parametrize(("factor", "status"), [(1.0, 0), (1.1, 1)])
def test_weights_that_are_offloaded_are_compared(tmp_path, factor, status):
    needs("accelerate")
    import accelerate

    for name in "ab":
        model, x = classifier()
        if name == "b":
            model.head.weight.data *= factor
            accelerate.cpu_offload(model, execution_device="cpu")
        with divergence.record(tmp_path / name), torch.no_grad():
            model(x)
    result = divergence.diff(tmp_path / "a", tmp_path / "b")
    assert (result.exit_status, [f.layer for f in result.findings]) == (status, ["head"] * status)


def test_a_plug_in_is_imported_in_every_process(verdict, here, monkeypatch):
    monkeypatch.syspath_prepend(here)
    monkeypatch.setenv("PYTHONPATH", str(here), prepend=os.pathsep)
    (here / "a_plug_in.py").write_text("import os\nopen(f'{os.getpid()}.imported', 'w').close()\n")
    words = "tests.support.zoo:fixture", "--devices", "cpu,cpu+hashseed=1", "--import", "a_plug_in"
    assert verdict("compare", *words)[0] == 0 and len(list(here.glob("*.imported"))) == 2
    del sys.modules["a_plug_in"]


@pytest.mark.parametrize(
    ("name", "words"), [("no_such_plug_in", "Install it"), ("a; print(1)", "name of a module")]
)
def test_a_plug_in_that_cannot_be_imported_is_refused(here, capsys, name, words):
    assert cli.run(["devices", "--import", name]) == 2 and words in capsys.readouterr().err
    assert cli.run(["devices"]) == 0


@pytest.mark.parametrize(
    ("model", "said"), [("encoder", "ROUNDING"), ("cnn", "only cpu writes the state norm.running")]
)
def test_a_device_with_no_storage_can_be_compared(shell, here, model, said):
    """In plain torch too, its batch norm leaves the running statistics as they were."""
    (here / "lazy_plug_in.py").write_text("import torch._lazy.ts_backend\ntorch._lazy.ts_backend.init()\n")
    done = shell(
        "compare",
        f"tests.support.portable:{model}",
        "--devices",
        "cpu,lazy",
        "--train",
        "--import",
        "lazy_plug_in",
    )
    assert said in done.stdout, done.stdout + done.stderr


def test_keras_asks_for_cudnn_only_on_a_gpu(monkeypatch):
    needs("keras", "tensorflow")
    import keras
    from keras.src.backend.tensorflow import rnn

    from tests.support import keras_zoo

    asked = []
    model, batch = keras_zoo.bilstm()
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(rnn, "_cudnn_lstm", lambda *_, **__: asked.append(True))
    result = divergence.compare(model, batch, devices="cpu,cpu+dtype=float16")
    assert (result.exit_status, asked, keras.backend.backend()) == (0, [], "tensorflow")
