"""`--generate`: the first token that differs, and why."""

import copy
import os
import re
import shlex

import pytest
import tokenizers
import torch
import transformers

import divergence
from divergence import cli
from tests.support import faults, language
from tests.support.language import partings, plain_partings, plain_tokens

MODELS = "tests.support.language"
UP = "model.layers.1.mlp.up_proj"


def found(result):
    return [(finding.layer, finding.step, finding.cause) for finding in result.findings]


@pytest.mark.parametrize("side", ["attention=eager", "cache=off", "batch=2"])
@pytest.mark.parametrize("build", [language.llama, language.experts, language.t5])
def test_healthy_models_are_quiet(build, side):
    result = divergence.compare(*build(), devices=f"cpu,cpu+{side}", generate=6)
    assert (found(result), result.exit_status) == ([], 0), result.unchecked
    assert [(row.compared, row.first_difference) for row in result.generation] == [(6, None)] * 3


def test_a_plain_module_generates_too():
    result = divergence.compare(*language.plain_decoder(), devices="cpu,cpu+dtype=float64", generate=5)
    assert (result.verdict, [row.compared for row in result.generation]) == ("rounding", [5, 5])


def test_a_row_ends_at_its_end_token():
    model, batch = language.llama()
    tokens = plain_tokens(model, batch, 6)
    model.generation_config.eos_token_id = end = tokens[1][2]
    result = divergence.compare(model, batch, devices="cpu,cpu+batch=1", generate=6)
    assert result.exit_status == 0
    assert [row.compared for row in result.generation] == [
        r.index(end) + 1 if end in r else 6 for r in tokens
    ]


@pytest.mark.parametrize(("step", "factor"), [(0, 1.5), (5, 1.5), (5, 1.001)])
def test_a_fault_is_placed_at_its_layer_and_step(step, factor):
    model, batch = language.wrong_from(step, factor)
    result = divergence.compare(model, batch, devices=faults.PAIR, generate=12)
    assert [place[:2] for place in found(result)] == [(UP, step)]
    with torch.backends.mkldnn.flags(enabled=False):
        wrong = plain_tokens(model, batch, 12)
    assert partings(result) == plain_partings(plain_tokens(model, batch, 12), wrong)
    assert not any(row.is_tie for row in result.generation)


@pytest.mark.parametrize("devices", ["cpu,cpu+cache=off", "cpu+cache=off,cpu"])
def test_a_fault_in_the_cached_path_does_not_spread_through_the_cache(devices):
    model, batch = language.spoiled(UP, lambda y, made: y * 1.2 if made >= 3 and y.shape[1] == 1 else y)
    result = divergence.compare(model, batch, devices=devices, generate=8)
    assert found(result) == [(UP, 3, "code")] and result.findings[0].depends_on == "cache"


def test_a_flip_within_rounding_is_a_tie_at_the_token_where_plain_generations_part(tmp_path):
    model, batch = language.llama()
    model.save_pretrained(tmp_path)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    plain = plain_partings(plain_tokens(model, batch, 40), plain_tokens(narrow, batch, 40))
    result = divergence.compare(model, batch, devices="cpu,cpu+dtype=bfloat16", generate=40)
    assert partings(result) == plain
    assert found(result) == [("lm_head", min(at for at, _ in plain if at is not None), "tie")]
    assert "nothing is broken" in result.findings[0].detail and "one token in" in result.findings[0].detail
    assert all(0 <= row.margins[0] < 0.2 and row.is_tie for row in result.generation if row.tokens)


@pytest.fixture
def folder(here):
    """A saved model whose words are w0, w1 and so on."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(120)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained("saved")
    language.llama()[0].save_pretrained("saved")
    return "saved"


def test_reports_show_the_two_candidates_and_no_other_text(folder, verdict, capsys, here):
    words = (
        "--text",
        "w17 w23 w5 w99",
        "--text",
        "w44",
        "--generate",
        60,
        "--markdown",
        "r.md",
        "--html",
        "r.html",
    )
    status, report = verdict(
        "compare", folder, *words, "--devices", "cpu,cpu+dtype=bfloat16", "--allow", "tie", "--all"
    )
    parted = [row for row in report["generation"] if row["tokens"]]
    assert status == 0 and parted and all(row["texts"] == [f"w{t}" for t in row["tokens"]] for row in parted)
    assert all(row["margin"] == row["margins"][0] for row in parted)
    candidates = {text for row in parted for text in row["texts"]}
    files = [(here / name).read_text() for name in ("r.md", "r.html", "report.json")]
    for text in (capsys.readouterr().out, *files):
        assert set(re.findall(r"\bw\d+\b", text)) == candidates


@pytest.mark.parametrize("side", ["cpu+attention=eager", "cpu+batch=1"])
def test_a_trace_guides_a_generation(side, verdict):
    assert verdict("record", f"{MODELS}:llama", "--generate", 6, "-o", "a.h5")[0] == 0
    status, report = verdict("compare", f"{MODELS}:llama", "--against", "a.h5", "--device", side)
    assert (status, [row["compared"] for row in report["generation"]]) == (0, [6, 6, 6])


def test_a_trace_of_an_encoder_and_decoder_without_a_cache(verdict):
    verdict("record", f"{MODELS}:t5", "--generate", 4, "--device", "cpu+cache=off", "-o", "a.h5")
    assert verdict("compare", f"{MODELS}:t5", "--against", "a.h5")[0] == 0


def test_a_fault_between_a_traces_full_steps_is_found_at_the_next(verdict):
    model = f"{MODELS}:wrong_from", "--arg", "step=3"
    verdict("record", *model, "--generate", 8, "-o", "a.h5")
    _, report = verdict("compare", *model, "--against", "a.h5", "--device", faults.FAULTY)
    assert [(finding["layer"], finding["step"]) for finding in report["findings"]] == [(UP, 7)]


def test_a_jump_that_a_trace_cannot_show_is_no_agreement(here):
    def build():
        return language.spoiled(UP, lambda y, made: y * 1.05 if made == 3 and faults.faulty() else y)

    language.once = build
    cli.run(["record", f"{MODELS}:once", "--generate", "8", "-o", "a.h5"])
    result = divergence.compare(build()[0], against="a.h5", device=faults.FAULTY)
    assert result.verdict == "inconclusive" and "--full-step 3" in result.next_command
    assert cli.run(shlex.split(result.next_command)[1:]) == 0
    assert found(divergence.compare(build()[0], against="a-step3.h5", device=faults.FAULTY))[0][:2] == (UP, 3)


def test_an_allowed_fault_does_not_hide_a_jump_at_another_step(here):
    def build():
        factors = {0: 1.001, 3: 1.5}
        return language.spoiled(UP, lambda y, made: y * factors.get(made, 1) if faults.faulty() else y)

    language.twice = build
    cli.run(["record", f"{MODELS}:twice", "--generate", "8", "-o", "a.h5"])
    result = divergence.compare(build()[0], against="a.h5", device=faults.FAULTY, allow=("kernel", "code"))
    assert result.findings and all(finding.allowed for finding in result.findings)
    assert result.exit_status == 2 and "the logits of token 3" in [item.what for item in result.unchecked]


def test_two_traces_are_compared_until_they_part(verdict):
    for name, side in (("a", "cpu"), ("b", "cpu+dtype=bfloat16"), ("c", "cpu+attention=eager")):
        verdict("record", f"{MODELS}:llama", "--generate", 40, "--device", side, "-o", f"{name}.h5")
    assert divergence.diff("a.h5", "c.h5").verdict == "rounding"
    live = divergence.compare(*language.llama(), devices="cpu,cpu+dtype=bfloat16", generate=40)
    assert partings(result := divergence.diff("a.h5", "b.h5")) == partings(live)
    assert [finding.cause for finding in result.findings] == ["tie"]


def test_repeat():
    assert divergence.repeat(*language.t5(), generate=5, runs=2).verdict == "identical"
    model = language.spoiled(
        UP, lambda y, made: y * (1 + int.from_bytes(os.urandom(4), "big") / 2**40) if made == 4 else y
    )
    result = divergence.repeat(*model, generate=8, runs=2)
    assert found(result) == [(UP, 4, "nondeterministic")] and len(result.generation) == 3


def test_the_callers_model_is_left_as_it_was():
    model, batch = language.llama()
    before = copy.deepcopy((vars(model.config), vars(model.generation_config)))
    divergence.compare(model, batch, devices="cpu,cpu+attention=eager", generate=2)
    assert (vars(model.config), vars(model.generation_config)) == before


@pytest.mark.parametrize(
    ("words", "side", "message"),
    [
        ([f"{MODELS}:llama"], "cache=off", "Add --generate"),
        ([f"{MODELS}:llama", "--generate", 2, "--train"], "cache=off", "Drop --train"),
        ([f"{MODELS}:llama", "--generate", 2], "cache=off+batch=1", "apart from cache="),
        ([f"{MODELS}:llama", "--generate", 2], "compile=eager", "Use compile=off"),
        ([f"{MODELS}:llama"], "attention=nothing", "Try attention=eager"),
        (["tests.support.zoo:cnn"], "attention=eager", "is for Hugging Face models"),
        (["tests.support.zoo:cnn", "--generate", 2], "onednn=off", "rows of token ids"),
    ],
)
def test_what_cannot_be_done_is_refused(words, side, message, refused):
    assert message in refused(*words, devices=f"cpu,cpu+{side}")


def test_a_wrong_logit_is_not_lost_among_ties():
    def spoil(logits, made):
        return (
            logits.index_fill(-1, torch.tensor(7), 8)
            if made == 13 and logits.dtype == torch.bfloat16
            else logits
        )

    model, _ = language.spoiled("lm_head", spoil)
    batch = language.prompts((7, *[8] * 15))
    result = divergence.compare(model, batch, devices="cpu,cpu+dtype=bfloat16", generate=16, allow="tie")
    assert result.exit_status == 1 and ("lm_head", 13) in [place[:2] for place in found(result)]


def test_an_adapter_generates_with_its_models_cache():
    peft = pytest.importorskip("peft")
    model, batch = language.spoiled(UP, lambda y, made: y * 1.2 if y.shape[1] == 1 else y)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    result = divergence.compare(model, batch, devices="cpu,cpu+cache=off", generate=3)
    assert found(result) == [(f"base_model.model.{UP}", 1, "code")]


@pytest.mark.parametrize("option", [("cache_implementation", "static"), ("prompt_lookup_num_tokens", 3)])
def test_options_for_speed_are_turned_off_and_listed(option):
    model, batch = language.llama()
    setattr(model.generation_config, *option)
    result = divergence.compare(model, batch, devices="cpu,cpu+attention=eager", generate=3)
    assert result.verdict == "rounding" and any(option[0] in item.what for item in result.unchecked)
