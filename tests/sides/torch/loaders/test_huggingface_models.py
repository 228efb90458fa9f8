"""Hugging Face folders, built from small configurations."""

import json
import re
import sys

import pytest
import torch

from divergence.sides.torch import loaders
from divergence.spec import Source
from tests.support import faults

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "private", "sentence"]


@pytest.fixture
def bert(here):
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(WORDS), **SMALL)
    )
    model.save_pretrained("bert")
    (here / "bert/vocab.txt").write_text("\n".join(WORDS))
    return model.eval()


def edit_config(here, **changes):
    path = here / "bert/config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_a_fault_is_placed_with_no_more_flags(bert, verdict):
    with faults.planted("addmm", faults.scaled(1.01), faults.weight_is(8, 12, position=2)):
        status, report = verdict("compare", "bert", "--devices", faults.PAIR)
    assert (status, report["findings"][0]["layer"]) == (1, "bert.encoder.layer.0.intermediate.dense")


def test_text_is_tokenised_and_never_described(bert, here):
    subject = loaders.load(Source(str(here / "bert"), text=("a private sentence", "a")))
    batch = subject.batch[1]
    assert batch["input_ids"].tolist() == [[2, 5, 6, 7, 3], [2, 5, 3, 0, 0]]
    assert torch.equal(subject.model(**batch).logits, bert(**batch).logits)
    assert re.fullmatch(r"folder \w{4} \(BertForSequenceClassification\)", subject.description)
    assert "private" not in subject.batch_description and "input_ids 2x5 int64" in subject.batch_description


def test_a_picture_goes_through_the_processor(here, refused):
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)).save_pretrained("vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (here / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    Image.new("LA", (20, 10), (255, 255)).save("white.png")
    subject = loaders.load(Source("vit", image=("white.png",)))
    torch.testing.assert_close(subject.batch[1]["pixel_values"], torch.ones(1, 3, 8, 8))
    assert subject.notes == ["white.png was converted from LA to RGB."]
    assert loaders.load(Source("vit")).batch[1]["pixel_values"].shape == (2, 3, 8, 8)
    assert "no use for --text" in refused("vit", "--text", "a")
    assert "could not be read as a picture" in refused("vit", "--image", "vit/config.json")


def test_an_encoder_decoder_gets_both_inputs(here):
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    assert list(loaders.load(Source("t5")).batch[1]) == ["input_ids", "decoder_input_ids"]
    assert loaders.load(Source("t5", shape=(3, 7))).batch[1]["input_ids"].shape == (3, 7)


def test_weights_that_would_be_made_up_are_an_error(bert, here, refused):
    edit_config(here, architectures=["BertForMaskedLM"])
    assert "cls.predictions" in refused("bert")


def test_remote_code_needs_trust(bert, here, refused):
    (here / "bert/own.py").write_text("open('created', 'w').close()")
    edit_config(here, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert "--trust" in refused("bert")
    assert not (here / "created").exists()


def test_broken_folders_are_explained(bert, here, refused, monkeypatch):
    assert "divergence compare bert" in refused("bert/model.safetensors").splitlines()[-1]
    (here / "bert/vocab.txt").unlink()
    assert "tokenizer" in refused("bert", "--text", "a")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert "pip install '.[huggingface]'" in refused("bert")
    (here / "bert/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refused("bert")


def drop_weight(folder, name):
    from safetensors.torch import load_file, save_file

    weights = {key: value.clone() for key, value in load_file(f"{folder}/model.safetensors").items()}
    del weights[name]
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


def test_a_missing_weight_is_an_error_only_if_the_run_reads_it(here, verdict, refused):
    convolutions = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,)}
    config = transformers.Wav2Vec2Config(**SMALL, **convolutions, num_conv_pos_embedding_groups=2)
    transformers.Wav2Vec2ForCTC(config).save_pretrained("speech")
    drop_weight("speech", "wav2vec2.masked_spec_embed")
    words = "speech", "--shape", "1,400"
    status, report = verdict("compare", *words, "--devices", "cpu,cpu+compile=eager")
    assert status == 0 and any("lacks wav2vec2.masked_spec_embed" in note for note in report["notes"])
    assert "masked_spec_embed" in refused(*words, "--train")
    drop_weight("speech", "lm_head.bias")
    assert verdict("compare", *words, "--devices", "cpu+compile=eager,cpu+compile=eager")[0] == 2
    assert "lm_head.bias" in refused(*words, "--depth", "0")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_an_adapter_folder_gives_what_peft_gives(here, verdict, refused, monkeypatch, kind):
    import peft

    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **SMALL)).save_pretrained("base")
    (here / "base/vocab.txt").write_text("\n".join(WORDS))
    lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS")
    config = lora if kind == "lora" else peft.PromptTuningConfig(num_virtual_tokens=2, task_type="SEQ_CLS")
    adapted = peft.get_peft_model(
        transformers.AutoModelForSequenceClassification.from_pretrained("base"), config
    )
    adapted.save_pretrained("adapter")
    (here / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    subject = loaders.load(Source("../adapter", text=("a private sentence",)))
    batch = subject.batch[1]
    assert torch.equal(subject.model.eval()(**batch).logits, adapted.eval()(**batch).logits)
    status, report = verdict("compare", "../adapter", "--devices", faults.PAIR)
    assert (status, report["backward"]) == (0, True)
    (here / "base").rename(here / "moved")
    assert "base" in refused("../adapter")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForMaskedLM"])
def test_an_adapter_that_names_no_task_gets_the_class_and_sizes_that_fit(here, kind):
    import peft

    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=8, **SMALL)).save_pretrained("base")
    model, heads = getattr(transformers, kind).from_pretrained("base", num_labels=3), ["pooler", "classifier"]
    model.resize_token_embeddings(10 if "LM" in kind else 8)
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=heads))
    model.save_pretrained("adapter")
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(loaders.load(Source("adapter")).model.eval()(ids)[0], model.eval()(ids)[0])


PORTS = """
import torch, transformers
class Port(torch.nn.Module):
    def __init__(self):
        super().__init__()
        inner = transformers.BertForSequenceClassification.from_pretrained("bert")
        inner.name_or_path = inner.bert.name_or_path = ""
        self.inner = inner
    def forward(self, ids):
        return self.inner(ids).logits
"""


@pytest.mark.parametrize("models", [("bert", "ports.py:Port"), ("ports.py:Port", "bert")])
def test_text_takes_the_tokenizer_of_either_model(bert, here, verdict, refused, models):
    (here / "ports.py").write_text(PORTS)
    status, report = verdict("compare", *models, "--text", "a private sentence")
    assert status == 0 and "1x5 int64" in report["batch"]
    assert "pass --input" in refused("ports.py:Port", "--text", "a")


@pytest.mark.parametrize(
    "error",
    [
        ImportError("\nTimmBackbone requires the timm library but it was not found in your environment."),
        ModuleNotFoundError("No module named 'timm.models'", name="timm.models"),
    ],
)
def test_a_missing_package_is_named(bert, refused, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(transformers.BertForSequenceClassification, "from_pretrained", fail)
    assert "pip install timm" in refused("bert")
