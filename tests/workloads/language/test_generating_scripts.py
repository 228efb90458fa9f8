"""`run` on a script's own `generate`."""

import pytest
import torch
import transformers

import divergence
from tests.support import language
from tests.support.language import partings, plain_partings


@pytest.fixture
def recorded(here):
    """Records one generation of each model; gives the comparison, and each side's new tokens."""

    def run(models, batch, count, **options):
        tokens = []
        for name, model in zip(("a.h5", "b.h5"), models):
            with divergence.record(name, steps=4):
                made = model.generate(**batch, max_new_tokens=count, **{"do_sample": False, **options})
            tokens.append(made[:, -count:].tolist())
        return divergence.diff("a.h5", "b.h5"), tokens

    return run


@pytest.mark.parametrize("build", [language.llama, language.t5])
def test_the_cache_and_the_padding_are_no_findings(build, recorded):
    (first, batch), second = build(), build()[0]
    for part in second.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("eager")
    result, tokens = recorded([first, second], batch, 6)
    assert (result.verdict, [row.compared for row in result.generation]) == ("rounding", [6] * 3), (
        result.findings
    )
    assert tokens[0] == language.plain_tokens(first, batch, 6)


def test_a_tie_is_named_even_after_the_recorded_calls(recorded, tmp_path):
    model, batch = language.llama()
    model.save_pretrained(tmp_path / "saved")
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(
            "saved", dtype=torch.bfloat16, attn_implementation=kind
        )
        for kind in ("sdpa", "eager")
    ]
    result, tokens = recorded(models, batch, 60)
    assert partings(result) == plain_partings(*tokens) and [f.cause for f in result.findings] == ["tie"]


def test_a_fault_is_one_finding_however_the_texts_part(recorded):
    (model, batch), wrong = language.llama(), language.llama()[0]
    wrong.model.layers[1].mlp.up_proj.weight.data *= 2
    result, tokens = recorded([model, wrong], batch, 10)
    assert [(f.layer, f.cause) for f in result.findings] == [("model.layers.1.mlp.up_proj", "weights")]
    assert partings(result) == plain_partings(*tokens)


def test_sampling_is_no_tie(recorded):
    model, batch = language.llama()
    result, tokens = recorded([model, model], batch, 10, do_sample=True)
    assert [finding.cause for finding in result.findings] == ["random"]
    assert partings(result) == plain_partings(*tokens)


def test_a_beam_search_is_compared_call_by_call(recorded):
    model, batch = language.llama()
    result, _ = recorded([model, model], batch, 4, num_beams=2)
    assert (result.verdict, result.generation) == ("identical", [])


def test_the_command_sees_a_generation_and_changes_nothing(here, shell):
    script = "from tests.support import language\nprint(language.plain_tokens(*language.llama(), 5))"
    (here / "script.py").write_text(script)
    done = shell("run", "-o", "a.h5", "--steps", "2", "script.py")
    assert done.stdout.strip() == str(language.plain_tokens(*language.llama(), 5))
    assert [row.compared for row in divergence.diff("a.h5", "a.h5").generation] == [5, 5, 5]


@pytest.mark.parametrize("name", ["repetition_penalty", "eos_token_id"])
def test_another_option_is_no_tie(name, recorded):
    (model, batch), other = language.llama(), language.llama()[0]
    value = 1.3 if name == "repetition_penalty" else language.plain_tokens(model, batch, 6)[0][3]
    setattr(other.generation_config, name, value)
    finding = recorded([model, other], batch, 6)[0].findings[0]
    assert (finding.cause, finding.detail.split()[0]) == ("code", name)


def test_a_cache_in_one_script_only_gives_no_verdict(recorded):
    (model, batch), other = language.t5(), language.t5()[0]
    other.generation_config.use_cache = False
    result = recorded([model, other], batch, 4)[0]
    assert result.verdict == "inconclusive" and "only one side has a cache" in str(result.unchecked)


@pytest.mark.parametrize("penalty", [3.0, -1.0])
def test_what_a_beam_search_returns_is_compared(here, penalty):
    (model, batch), texts = language.llama(), []
    search = {"num_beams": 3, "eos_token_id": list(range(1, 20)), "early_stopping": "never"}
    for name, each in (("a.h5", 3.0), ("b.h5", penalty)):
        with divergence.record(name, steps=2):
            texts.append(model.generate(**batch, max_new_tokens=8, length_penalty=each, **search).tolist())
    details = [finding.detail for finding in divergence.diff("a.h5", "b.h5").findings]
    assert (texts[0] == texts[1]) == (penalty == 3.0) == (not details)
    assert all("length_penalty" in detail for detail in details[:1])
