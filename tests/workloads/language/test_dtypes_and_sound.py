"""What `dtype=` means for a Hugging Face model, and batches from sound."""

import numpy as np
import pytest
import soundfile
import torch
import transformers

import divergence
from divergence.sides.torch import loaders
from divergence.spec import Source
from tests.support import language


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("build", [language.llama, language.t5])
def test_a_dtype_is_what_from_pretrained_makes_of_it(build, dtype, here):
    model = build()[0]
    batch = {"input_ids": torch.randint(3, 120, (1, 200), generator=torch.Generator().manual_seed(0))}
    batch.update({"decoder_input_ids": batch["input_ids"][:, :5]} if model.config.is_encoder_decoder else {})
    model.save_pretrained("saved")
    divergence.compare(model, batch, devices=f"cpu,cpu+dtype={dtype}", backward=False, output="r.h5")
    with divergence.open_trace("r.h5") as trace, torch.no_grad():
        plain = type(model).from_pretrained("saved", dtype=getattr(torch, dtype))(**batch).logits
        assert np.array_equal(trace.tensor("", path="logits", side=1), plain.float().numpy())


@pytest.fixture
def speech(here):
    """A tiny Whisper, and one second of a tone."""
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=60,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        max_source_positions=100,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
        decoder_start_token_id=2,
        suppress_tokens=None,
        begin_suppress_tokens=None,
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained("saved")
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained("saved")

    def save(name, rate, channels=1):
        tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate) * np.hanning(rate) / 2
        soundfile.write(name, np.stack([tone] * channels, 1), rate)
        return name

    return save


def test_sound_is_the_same_however_it_was_saved(speech):
    files = speech("plain.wav", 16_000), speech("stereo.flac", 44_100, 2)
    batch = loaders.load(Source("saved", audio=files)).batch[1]
    assert torch.allclose(*batch["input_features"], atol=0.02)


def test_the_decoder_reads_the_models_own_answer(speech):
    subject = loaders.load(Source("saved", audio=(speech("a.wav", 16_000),)))
    ids = subject.batch[1]["decoder_input_ids"]
    assert ids[0, 0] == 2 and torch.equal(
        subject.model(**subject.batch[1]).logits.argmax(-1)[:, :-1], ids[:, 1:]
    )


def test_a_speech_model_generates_from_sound(speech, verdict):
    words = "saved", "--audio", speech("a.wav", 16_000), "--generate", 4, "--devices", "cpu,cpu+cache=off"
    status, report = verdict("compare", *words)
    assert (status, len(report["generation"])) == (0, 1)


def test_what_is_no_sound_is_refused(speech, here, refused):
    (here / "text.wav").write_text("no sound")
    soundfile.write("empty.wav", np.zeros(0), 16_000)
    for name, message in (
        ("text", "could not be read"),
        ("empty", "holds no sound"),
        ("none", "could not be read"),
    ):
        assert message in refused("saved", "--audio", f"{name}.wav")
    language.llama()[0].save_pretrained("llama")
    assert "no use for --audio" in refused("llama", "--audio", "text.wav")
