import json
import math
import re
from pathlib import Path

import pytest
from synthetic_results import apart, fault, named, repeated, result, tf32, trained

from divergence.report import json_report
from divergence.trace.result import Cost, Finding
from divergence.trace.schema import Unchecked


def parsed(made):
    return json.loads(
        json_report.render(made), parse_constant=lambda word: pytest.fail(f"{word} is not JSON")
    )


def test_the_keys_that_users_rely_on():
    report = parsed(result(tf32(), fault(), unchecked=[Unchecked("head", "it is sparse")]))
    assert (report["schema"], report["verdict"], report["coverage"]) == (1, "diverged", 1.0)
    assert report["unchecked"] == [{"what": "head", "reason": "it is sparse", "essential": False}]
    first, second = report["findings"]
    assert first["layers"] == ["stem", "block1.conv", "head"]
    expected = {
        "layer": "block2.conv", "call": 0, "pass": "forward", "step": 0, "op": "convolution",
        "cause": "kernel", "side": 1, "rel_error": 1e-4,
        "ulp": {"median": 1190, "p99": 2200, "max": 2301, "dtype": "float32"},
    }  # fmt: skip
    assert {key: second[key] for key in expected} == expected
    assert second["remedy"]["python"] == ["torch.backends.cudnn.enabled = False"]


def test_inf_and_nan_are_null_with_a_reason():
    finding = fault(
        difference=apart(0.1, nonfinite=3), errors=(0.0, math.inf), cost=Cost("outputs", math.nan, 0)
    )
    (found,) = parsed(result(finding))["findings"]
    assert (found["rel_error"], found["nonfinite"], found["float64_errors"]) == (None, 3, [0.0, None])


def test_a_finding_without_figures_has_the_same_keys():
    bare, full = parsed(result(Finding("", 0, "setup", "inputs"), fault()))["findings"]
    assert bare.keys() == full.keys()
    assert [bare[key] for key in ("layer", "op", "side", "rel_error", "ulp")] == ["", None, None, None, None]


@pytest.mark.parametrize("name", ["a|b\n<script>\x1b[0m", "/block1/conv/Conv", "\u5c64" * 900])
def test_layer_names_are_exact(name):
    report = parsed(named(name))
    assert report["findings"][0]["layer"] == report["layers"][0]["layer"] == name


def test_the_manual_lists_every_key():
    def keys(value):
        if isinstance(value, list):
            return {key for item in value for key in keys(item)}
        if not isinstance(value, dict):
            return set()
        return {
            *value,
            *keys([item for key, item in value.items() if key not in ("environment", "settings")]),
        }

    manual = set(
        re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/reference/reports.md").read_text("utf-8"))
    )
    assert keys([parsed(result(fault())), parsed(trained()), parsed(repeated())]) - manual == set()
