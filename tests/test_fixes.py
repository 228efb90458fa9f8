"""The lines to paste are run, and must do what the side's setting does."""

import pytest
import torch

from divergence.fixes import python_lines
from divergence.sides.torch import settings
from divergence.spec import CHOICES, SideSpec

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


@pytest.mark.parametrize(
    ("switch", "dtype"), [("dtype=float64", torch.float64), ("autocast=bfloat16", torch.bfloat16)]
)
def test_the_lines_change_the_dtype(switch, dtype):
    names = paste(switch, model=torch.nn.Linear(2, 2), x=torch.ones(2, 2))
    assert names["model"](names["x"]).dtype == dtype


def test_the_lines_change_the_layout():
    names = {"model": torch.nn.Conv2d(3, 4, 3), "x": torch.ones(1, 3, 5, 5)}
    for layout in ("channels_last", "contiguous"):
        names = paste(f"layout={layout}", model=names["model"], x=names["x"])
        assert names["model"](names["x"]).is_contiguous() == (layout == "contiguous")


def test_what_must_precede_python_is_a_comment():
    assert python_lines("hashseed=0+threads=1", "cpu") == [
        "# Start Python with PYTHONHASHSEED=0 in its environment.",
        "torch.set_num_threads(1)",
    ]


@pytest.mark.parametrize("switch", ["tf32=emulate", "python=/bin/python", "dtype=evil()", "nonsense", ""])
def test_no_lines_where_python_has_none(switch):
    assert python_lines(switch, "cpu") == []
