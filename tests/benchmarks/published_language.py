"""Published language models: quiet across attention, cache and batch, and exact about a flipped token."""

import numpy as np
import torch
import transformers

import divergence

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Once upon a time, in a village by the sea,", "The history of computing"]
SIDES = ("attention=eager", "cache=off", "batch=1")


def decoder(name, dtype=torch.float32, prompts=PROMPTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, dict(tokenizer(prompts, return_tensors="pt", padding=True))


def t5(name):
    prompts = [f"translate English to German: {prompt}" for prompt in PROMPTS]
    batch = transformers.AutoTokenizer.from_pretrained(name)(prompts, return_tensors="pt", padding=True)
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), dict(batch)


def whisper(name):
    time = np.arange(48_000) / 16_000
    chirps = [np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(9 * time) / 4 for pitch in (150, 400)]
    batch = transformers.AutoFeatureExtractor.from_pretrained(name)(
        chirps, sampling_rate=16_000, return_tensors="pt"
    )
    return transformers.WhisperForConditionalGeneration.from_pretrained(name), dict(batch)


MODELS = {
    SMOLLM: decoder,
    "distilbert/distilgpt2": decoder,
    "google-t5/t5-small": t5,
    "openai/whisper-tiny": whisper,
}


def first_differences(count=128):
    """For SmolLM2 in bfloat16 against float32: each row's, as reported and by two plain generations."""
    models = [decoder(SMOLLM, dtype) for dtype in (torch.float32, torch.bfloat16)]
    texts = [model.generate(**batch, max_new_tokens=count, do_sample=False) for model, batch in models]
    start, plain = models[0][1]["input_ids"].shape[1], []
    for a, b in zip(*(text[:, start:].tolist() for text in texts)):
        plain.append(next(((n, (x, y)) for n, (x, y) in enumerate(zip(a, b)) if x != y), (None, None)))
    result = divergence.compare(*models[0], devices="cpu,cpu+dtype=bfloat16", generate=count)
    return result, [(row.first_difference, row.tokens) for row in result.generation], plain


def table(names):
    """Prints the rows of the models with those parts in their names, and gives how many are wrong."""
    print(f"\n| Model | {' | '.join(f'`{side}`' for side in SIDES)} |\n|---|{'---|' * len(SIDES)}")
    chosen, failures = [name for name in MODELS if not names or any(part in name for part in names)], 0
    for name in chosen:
        model, batch = MODELS[name](name)
        results = [divergence.compare(model, batch, devices=f"cpu,cpu+{s}", generate=24) for s in SIDES]
        failures += sum(result.exit_status != 0 for result in results)
        cells = [f"{r.verdict} ({max(row.error for row in r.generation):.0e})" for r in results]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if SMOLLM in chosen:
        result, reported, plain = first_differences()
        failures += reported != plain or [finding.cause for finding in result.findings] != ["tie"]
        print(f"\nbfloat16: {reported} reported, {plain} by plain generation; {result.findings[0].detail}")
    return failures
