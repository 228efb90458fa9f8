"""The settings around a model: which are recorded, what is said of them, and what stays private."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import divergence
from divergence.report import json_report, terminal
from divergence.sides.configuration import public_settings
from tests.conftest import needs
from tests.support import advised

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TEXT = "good good bad good bad bad"


def tokenizer(words=("?", "good", "bad"), **options):
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"model_max_length": 16, "pad_token": "?", **options}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def bert(kind=transformers.BertForSequenceClassification, labels=("no", "yes"), **options):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=3, id2label=dict(enumerate(labels)), **SIZES, **options)
    return kind(config).eval()


def pipeline(model=None, words=None, call=None, **options):
    made = tokenizer(**options, **({"words": words} if words else {}))
    classify = transformers.pipeline("text-classification", model=bert(**model or {}), tokenizer=made)
    classify(TEXT, truncation=True, **call or {})


def diffed(cloud, laptop):
    for name, script in (("cloud.h5", cloud), ("laptop.h5", laptop)):
        with divergence.record(name):
            script()
    result = divergence.diff("cloud.h5", "laptop.h5")
    return result, " ".join(terminal.plain(result).split())


def test_keys_with_no_effect_raise_no_alarm(here):
    def laptop():
        unused = tokenizer(model_max_length=2)
        pipeline(
            {"name_or_path": "/home/someone/model", "transformers_version": "4.0", "note": 3}, verbose=True
        )
        return unused

    result, said = diffed(pipeline, laptop)
    assert (result.verdict, result.changed_settings) == ("identical", [])
    assert "The code after the last call of a model was not seen" in said


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_max_length": 4}, "model_max_length is 16 in cloud.h5 and 4 in laptop.h5 (tokenizer)"),
        ({"call": {"max_length": 4}}, "the argument max_length is not given in cloud.h5 and 4 in laptop.h5"),
        ({"words": ("?", "bad", "good")}, "vocabulary is list"),
        ({"model": {"layer_norm_eps": 0.1}}, "layer_norm_eps is 1e-12 in cloud.h5 and 0.1 in laptop.h5"),
    ],
)
def test_the_one_key_that_differs_is_named(here, change, words):
    result, said = diffed(pipeline, lambda: pipeline(**change))
    assert result.exit_status == 1 and len(result.changed_settings) == 1 and words in said
    assert result.findings[0].source.startswith("test_configuration.py:")
    assert "classify(" in result.findings[0].source


@pytest.mark.parametrize(
    ("labels", "words"),
    [(("yes", "no"), "the same labels in another order"), (("no", "Acme Ltd"), "other names to 1 of the 2")],
)
def test_another_label_map_is_a_finding_that_shows_no_label(here, labels, words):
    result, said = diffed(pipeline, lambda: pipeline({"labels": labels}))
    assert [found.reason for found in result.findings] == ["label_map"] and words in said
    assert "classify(" in result.findings[0].source
    assert "Acme" not in json_report.render(result) and b"Acme" not in Path("laptop.h5").read_bytes()


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"problem_type": "multi_label_classification"}, 1),
        ({"problem_type": "single_label_classification"}, 0),
        ({"label2id": {"yes": 0, "no": 1}}, 1),
        ({"label2id": None}, 0),
    ],
)
def test_other_settings_that_act_after_the_last_layer(options, status):
    a, b = (bert(**{"label2id": {"no": 0, "yes": 1}, **own}) for own in ({}, options))
    assert divergence.compare(a, torch.tensor([[1, 2]]), other=b).exit_status == status


def test_a_line_with_triple_quotes_is_not_shown(here):
    with divergence.record("a.h5"):
        advised.mlp()[0](torch.ones(len("""a "private" prompt"""), 4))
    assert b"private" not in Path("a.h5").read_bytes()


def test_reading_a_parametrised_weight_is_no_call_of_a_model(here):
    def script(seed):
        torch.manual_seed(seed)
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2, bias=False))
        torch.nn.init.normal_(layer.weight)
        layer.load_state_dict({key: torch.ones_like(value) for key, value in layer.state_dict().items()})
        layer(torch.ones(1, 4))

    assert diffed(lambda: script(0), lambda: script(1))[0].verdict == "identical"


@pytest.mark.parametrize(
    ("kind", "status"), [("BertModel", 0), ("BertForQuestionAnswering", 0), ("BertForTokenClassification", 1)]
)
def test_a_label_map_counts_only_where_a_layer_scores_labels(kind, status):
    a, b = (bert(getattr(transformers, kind), labels) for labels in ("ab", "ba"))
    assert divergence.compare(a, torch.tensor([[1, 2]]), other=b).exit_status == status


def test_a_tokenizer_that_was_only_used_elsewhere_is_read_too(here):
    def script(side):
        made = tokenizer(padding_side=side)
        batch, model = made([TEXT, "bad"], padding=True, return_tensors="pt"), bert()
        with divergence.record(f"{side}.h5"):
            model(**batch)
        del made

    script("left"), script("right")
    result = divergence.diff("left.h5", "right.h5")
    assert [(change.key, change.values) for change in result.changed_settings] == [
        ("padding_side", ("'left'", "'right'"))
    ]


def test_sound_that_was_not_resampled(here):
    def script(rate):
        features = transformers.Wav2Vec2FeatureExtractor()
        sound = np.sin(np.arange(rate) / rate * 2000).astype("float32")
        torch.manual_seed(0)
        torch.nn.Conv1d(1, 2, 10, 5)(features(sound, sampling_rate=16000, return_tensors="pt").input_values)

    _, said = diffed(lambda: script(16000), lambda: script(44100))
    assert "not resampled from 44,100 to 16,000 Hz" in said and "Resample the sound" in said


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("DDIMScheduler", {}, "IDENTICAL"),
        ("DDPMScheduler", {}, "class is DDIMScheduler in cloud.h5 and DDPMScheduler in laptop.h5"),
        ("DDIMScheduler", {"prediction_type": "v_prediction"}, "prediction_type is 'epsilon' in cloud.h5"),
    ],
)
def test_a_diffusion_loop(here, kind, options, words):
    needs("diffusers")
    import diffusers

    kinds = diffusers.DDIMScheduler, getattr(diffusers, kind)

    @torch.no_grad()
    def script(scheduler):
        model, x = advised.mlp()[0][0], torch.randn(4, 4)
        scheduler.set_timesteps(4)
        for step in scheduler.timesteps:
            x = scheduler.step(model(x)[:, :4], step, x).prev_sample

    result, said = diffed(lambda: script(kinds[0]()), lambda: script(kinds[1](**options)))
    assert words in said and ("the code between the two calls differs" in said) == bool(result.findings)


@pytest.mark.parametrize("longest", [16, 3])
def test_sentence_transformers(here, longest):
    needs("sentence_transformers")
    from sentence_transformers import SentenceTransformer

    bert(transformers.BertModel).save_pretrained("bert")
    tokenizer().save_pretrained("bert")

    def script(length):
        model = SentenceTransformer(str(here / "bert"), device="cpu")
        model.max_seq_length = length
        model.encode([TEXT, "bad"])

    result, said = diffed(lambda: script(16), lambda: script(longest))
    assert (result.exit_status, "is 16 in cloud.h5 and 3 in" in said) == (longest == 3, longest == 3)


@pytest.mark.parametrize("step", [1, 40])
def test_other_inputs_after_a_call_that_agreed_are_placed_between_the_calls(here, step):
    @torch.no_grad()
    def script(wrong_from):
        model, x = advised.mlp()
        for number in range(45):
            model(x * (2 if number >= wrong_from else 1) + len("a private prompt"))  # of Dr Someone

    result, said = diffed(lambda: script(99), lambda: script(step))
    found = json.loads(json_report.render(result))["findings"][0]
    assert (found["step"], found["cause"]) == (step, "inputs") and "between the two calls" in said
    assert found["source"].endswith('model(x * (2 if number >= wrong_from else 1) + len("..."))')
    assert found["source"].partition(": ")[0] in found["between_calls"]


def test_only_numbers_flags_and_common_words_are_kept():
    settings = public_settings(
        {
            "token": "hf_secret", "api_key": 1234, "add_bos_token": True, "account": 4111111111111111,
            "cache_dir": "/home/someone", "system_prompt": "You work for Acme", "act": "gelu",
            "routes": {"acme": 1}, "size": {"height": 8}, "mean": [0.5, 0.25], "weights": torch.ones(2),
        }
    )  # fmt: skip
    kept = {
        "add_bos_token": "True",
        "account": "4e+15",
        "act": "'gelu'",
        "size.height": "8",
        "mean": "[0.5, 0.25]",
    }
    assert settings.keys() - kept.keys() == {"system_prompt", "routes"} and kept.items() <= settings.items()
    assert "acme" not in str(settings).lower()
