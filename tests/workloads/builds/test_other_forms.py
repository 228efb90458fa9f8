"""One model in two forms: two versions of its library, or its calls in another order."""

import sys
import types

import pytest
import torch
from torch import nn

import divergence
from divergence import cli
from divergence.errors import DivergenceError
from divergence.terms import Slot


class Attend(nn.Module):
    """Version 1 returns its bias with the mask added, and version 2 without."""

    def __init__(self, version, scale):
        super().__init__()
        self.query, self.version = nn.Linear(8, 8), version
        self.scale = lambda: scale

    def forward(self, x, bias):
        mask = torch.full((6, 6), -30.0).triu(1)
        weights = (self.query(x) @ x.mT * self.scale() + bias + mask).softmax(-1)
        return weights @ x, bias + mask if self.version == 1 else bias * 1


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Rotary(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("rates", base ** -torch.arange(8.0).div(8), persistent=False)

    def forward(self, x):
        return x * (torch.arange(6.0)[:, None] * self.rates).cos()


class Model(nn.Module):
    def __init__(self, version, scale=0.3, base=100.0, eps=1e-5):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.rotary, self.attend = nn.Embedding(30, 8), Rotary(base), Attend(version, scale)
        self.norm, self.head, self.tables = nn.LayerNorm(8, eps), nn.Linear(8, 30), nn.Identity()
        self.version = lambda: version
        moved = {"rope_theta": base} if version == 1 else {"rope_parameters": {"rope_theta": base}}
        self.config = types.SimpleNamespace(**moved)

    def forward(self, input_ids, **_):
        x, bias = self.rotary(self.embed(input_ids)), torch.linspace(0, 1, 36).view(6, 6)
        if self.version() == 1:
            torch.rand(())  # as a layer drop draws in eval mode
            bias = self.tables(bias)
        hidden = self.norm(x + self.attend(x, bias)[0])
        cache = (x * 2,) if self.version() == 1 else {"layers": [{"keys": x * 2}]}
        return {"logits": self.head(hidden), "past_key_values": cache}


IDS = torch.arange(12).view(2, 6)


@pytest.fixture
def upgraded(here, monkeypatch):
    """Compares version 1, in a trace, with version 2: by `diff`, and running against that trace."""
    library = types.ModuleType("library")
    library.__file__ = "site-packages/library.py"
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setattr(Model, "__module__", "library")

    def record(name, model, **more):
        library.__version__ = f"{model.version()}.0"
        with divergence.record(name):
            (model.eval()(input_ids=IDS, **more)["logits"] ** 2).mean().backward()

    def run(model, **more):
        record("old.h5", Model(1))
        record("new.h5", model, **more)
        model.zero_grad()
        return divergence.diff("old.h5", "new.h5"), divergence.compare(model, against="old.h5")

    return run


def test_another_form_with_equal_results_is_a_note(upgraded):
    for result in upgraded(Model(2), cache_position=torch.arange(6)):
        assert result.exit_status == 0
        assert any("library 1.0 on side 0 and 2.0 on side 1" in note for note in result.notes)


def test_other_code_is_still_placed(upgraded):
    for result in upgraded(Model(2, scale=0.35)):
        assert [(found.layer, found.cause) for found in result.findings] == [("attend", "code")]


def test_a_slight_change_is_still_found(upgraded):
    for result in upgraded(Model(2, eps=1e-4)):
        assert [found.layer for found in result.findings] == ["norm"]


def test_a_wrong_backward_pass_is_still_found(upgraded):
    model = Model(2)
    model.head.forward = lambda x: nn.Linear.forward(model.head, Halved.apply(x))
    for result in upgraded(model):
        assert [(found.layer, found.phase) for found in result.findings] == [("head", "backward")]


def test_a_setting_that_has_moved_is_named_with_both_values(upgraded):
    for result in upgraded(Model(2, base=500.0)):
        assert [found.layer for found in result.findings] == ["rotary"]
        assert [(each.key, each.values) for each in result.changed_settings] == [
            ("rope_theta", ("100", "500"))
        ]


class Table(nn.Module):
    def forward(self, x, rate):
        return (x * rate).sin()


class Tables(nn.Module):
    def __init__(self, rates, spare=None, sign=1):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.spare = Table(), nn.Linear(6, 3), nn.Tanh()
        self.options = lambda: (rates, spare, sign)

    def forward(self, x, scale=None, ignored=None):
        rates, spare, sign = self.options()
        made = {rate: self.table(x, rate) for rate in rates}
        if spare is not None:
            made[0.5] = made[0.5] + spare * self.spare(x)
        return self.head((made[0.5] - sign * made[2.0]) * (1 if scale is None else scale))


def diffed(first, second, change=0.0, **given):
    x = torch.linspace(1, 2, 24).view(4, 6)
    for name, model, batch, more in (("a.h5", first, x, {}), ("b.h5", second, x * (1 + change), given)):
        with divergence.record(name), torch.no_grad():
            model(batch, **more)
    return divergence.diff("a.h5", "b.h5")


def test_independent_calls_may_come_in_any_order(here):
    assert diffed(Tables((0.5, 2.0)), Tables((2.0, 0.5))).exit_status == 0
    (found,) = diffed(Tables((0.5, 2.0)), Tables((2.0, 0.5), sign=-1)).findings
    assert found.layer == ""


@pytest.mark.parametrize(("weight", "status"), [(0.0, 0), (1e-3, 1), (1.0, 1)])
def test_a_call_of_one_side_is_a_finding_only_if_it_has_an_effect(here, weight, status):
    result = diffed(Tables((0.5, 2.0)), Tables((0.5, 2.0), spare=weight))
    assert result.exit_status == status and [found.layer for found in result.findings] == ["spare"] * status


def test_an_input_of_one_side_is_a_finding_only_if_it_has_an_effect(here):
    result = diffed(Tables((0.5, 2.0)), Tables((0.5, 2.0)), ignored=torch.ones(4))
    assert result.exit_status == 0 and "Only side 1 is given ignored" in " ".join(result.notes)
    found = diffed(Tables((0.5, 2.0)), Tables((0.5, 2.0)), scale=torch.tensor(2.0)).findings[0]
    assert found.cause == "inputs" and "only side 1 has scale" in found.detail


@pytest.mark.parametrize(("change", "causes"), [(2e-7, []), (1e-4, ["inputs"])])
def test_a_batch_that_differs_in_its_last_bits_is_the_same_data(here, change, causes):
    result = diffed(Tables((0.5, 2.0)), Tables((0.5, 2.0)), change)
    assert [found.cause for found in result.findings] == causes and result.exit_status == len(causes)


def test_a_trace_whose_gradients_began_at_the_cache_too_is_refused_by_diff_and_still_guides(
    here, monkeypatch
):
    model = Model(2)
    (here / "model.py").write_text(f"from {__name__} import IDS, Model\ndef build(): return Model(2), IDS")
    with monkeypatch.context() as patch:
        patch.setattr(Slot, "is_carried", False)
        assert cli.run(["record", "model.py:build", "-o", "old.h5"]) == 0
    assert cli.run(["record", "model.py:build", "-o", "new.h5"]) == 0
    with pytest.raises(DivergenceError, match="Record it again"):
        divergence.diff("old.h5", "new.h5")
    assert divergence.compare(model, against="old.h5").verdict == "identical"


def test_a_training_in_two_versions_agrees_though_one_has_a_buffer_more(upgraded):
    for version in (1, 2):
        sys.modules["library"].__version__, model = f"{version}.0", Model(version)
        model.register_buffer("spare", torch.ones(4 * version), persistent=False)
        optimizer = torch.optim.AdamW(model.parameters())
        with divergence.record(f"{version}.h5"):
            for _ in range(8):
                optimizer.zero_grad()
                (model(input_ids=IDS)["logits"] ** 2).mean().backward()
                optimizer.step()
    assert divergence.diff("1.h5", "2.h5").exit_status == 0
