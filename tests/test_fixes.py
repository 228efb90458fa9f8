"""The lines to paste are run, and must do what the side's setting does."""

import pytest
import torch

from divergence.fixes import Fix, python_lines
from divergence.sides.torch import settings
from divergence.spec import CHOICES, SideSpec
from tests.support import zoo

FLAGS = ("tf32", "cudnn", "benchmark", "cudnn_deterministic", "onednn", "deterministic", "fastpath", "sdpa")
SWITCHES = [(name, value) for name in FLAGS for value in CHOICES[name] if value != "emulate"]


def paste(switch, device="cpu", **names):
    names["torch"] = torch
    exec("\n".join(python_lines(switch, device)), names)
    return names


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("name", "value"), [*SWITCHES, ("threads", "1")])
def test_the_lines_set_the_flag(name, value, device):
    opposite = {"on": "off", "off": "on", "math": "flash", "1": "2"}.get(value, "math")
    with settings.applied(SideSpec(device, ((name, opposite),))):
        paste(f"{name}={value}", device)
        assert settings.effective(SideSpec(device))[name] == value


def test_tf32_goes_off_under_a_global_setting_and_old_flags_stay_readable():
    before = torch.backends.fp32_precision
    with settings.applied(SideSpec("cuda")):
        torch.backends.fp32_precision = "tf32"
        try:
            paste("tf32=off", "cuda")
            assert settings.effective(SideSpec("cuda"))["tf32"] == "off"
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        finally:
            torch.backends.fp32_precision = before


AWKWARD = ["long" * 20, "it's", 'a "b"', "x y\n); print(1", "ü"]


def test_layer_names_stay_text_in_the_lines():
    model = zoo.chain(**{name: torch.nn.Linear(2, 2) for name in [*AWKWARD, "untouched"]}).half()
    lines = Fix("dtype=float32", 1, tuple((name, "float16") for name in AWKWARD)).lines("cpu+dtype=float16")
    exec("\n".join(lines), {"torch": torch, "model": model})
    assert [layer.weight.dtype for layer in model] == [torch.float32] * 5 + [torch.float16]
    assert model(torch.ones(2).half()).dtype == torch.float16


def test_a_stored_fix_cannot_bring_its_own_code():
    assert Fix("dtype=float32); evil(", 0, (("a", None),)).lines("cpu") == []
    assert "evil" not in "".join(Fix("dtype=float32", 0, (("a", "evil()"),)).lines('cpu"); evil("'))


def test_the_lines_make_a_layers_input_contiguous():
    model = zoo.chain(a=torch.nn.Conv2d(3, 4, 3)).to(memory_format=torch.channels_last)
    exec(
        "\n".join(Fix("layout=contiguous", 1, (("a", None),)).lines("cpu")), {"torch": torch, "model": model}
    )
    assert model(torch.ones(1, 3, 5, 5).to(memory_format=torch.channels_last)).is_contiguous()


def test_what_must_precede_python_is_a_comment():
    assert python_lines("hashseed=0+threads=1", "cpu") == [
        "# Start Python with PYTHONHASHSEED=0 in its environment.",
        "torch.set_num_threads(1)",
    ]


@pytest.mark.parametrize("switch", ["tf32=emulate", "python=/bin/python", "dtype=evil()", "nonsense", ""])
def test_no_lines_where_python_has_none(switch):
    assert python_lines(switch, "cpu") == []
