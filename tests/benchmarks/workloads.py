"""Published models with seeded batches, as code references: tests.benchmarks.workloads:resnet."""

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _seeded():
    return torch.Generator().manual_seed(0)


def resnet(batch=4):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224, generator=_seeded())}


def gpt2(batch=4):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, {"input_ids": torch.randint(50257, (batch, 128), generator=_seeded())}


def minilm(batch=4):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = torch.arange(64) < torch.linspace(64, 20, batch)[:, None]
    ids = torch.randint(1000, 30000, (batch, 64), generator=_seeded())
    return model, {"input_ids": ids * mask, "attention_mask": mask.long()}


def whisper(batch=1):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.randn(batch, 80, 3000, generator=_seeded()) / 2
    ids = torch.randint(50000, (batch, 16), generator=_seeded())
    return model, {"input_features": features, "decoder_input_ids": ids}


def billion():
    """A Llama of 1.1 billion float32 parameters, with random weights."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=32000,
    )
    return transformers.LlamaForCausalLM(config), {
        "input_ids": torch.randint(32000, (1, 64), generator=_seeded())
    }
