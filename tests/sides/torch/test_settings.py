"""torch's global flags stay the caller's."""

import pytest
import torch
from torch import nn

import divergence
from divergence.sides.torch import settings
from divergence.spec import SideSpec

backends = torch.backends
FLAGS = [
    (backends, "fp32_precision", "tf32"),
    (backends, "fp32_precision", "ieee"),
    (backends.cudnn, "fp32_precision", "ieee"),
    (backends.mkldnn, "deterministic", True),
    (backends.cuda.matmul, "allow_fp16_accumulation", True),
]


@pytest.fixture(autouse=True)
def restored():
    with settings.applied(SideSpec()):
        yield


@pytest.mark.parametrize(("holder", "name", "value"), FLAGS)
def test_a_flag_that_the_model_sets_is_put_back(holder, name, value):
    model, before = nn.Linear(4, 4), (getattr(holder, name), settings.read_flags())
    model.register_forward_pre_hook(lambda *_: setattr(holder, name, value))
    divergence.compare(model, torch.ones(2, 4), devices="cpu,cpu")
    assert (getattr(holder, name), settings.read_flags()) == before


def test_a_default_dtype_that_the_models_file_sets_is_put_back(here):
    (here / "wide.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\n"
        "def build():\n    return torch.nn.Linear(4, 4), torch.ones(2, 4)\n"
    )
    assert divergence.compare("wide.py:build", devices="cpu,cpu").header.sides[0].dtype == "float64"
    assert torch.get_default_dtype() == torch.float32


def test_the_callers_global_precision_still_governs_each_op_afterwards():
    backends.fp32_precision = "tf32"
    divergence.compare(nn.Linear(4, 4), torch.ones(2, 4), devices="cpu,cpu+tf32=off")
    assert backends.mkldnn.conv.fp32_precision == "tf32"
    backends.fp32_precision = "ieee"
    assert backends.mkldnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"


def test_frozen_flags_are_set_for_a_side_and_stay_frozen():
    backends.disable_global_flags()
    result = divergence.compare(nn.Conv2d(3, 4, 3), torch.ones(2, 3, 8, 8), devices="cpu,cpu+onednn=off")
    assert [side.settings["onednn"] for side in result.header.sides] == ["on", "off"]
    assert result.exit_status == 0 and backends.flags_frozen() and backends.mkldnn.enabled
