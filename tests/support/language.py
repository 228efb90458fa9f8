"""Tiny language models with seeded weights, and ways to break them."""

import torch
import transformers
from torch import nn

SIZES = {"vocab_size": 120, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}


def prompts(lengths=(8, 5, 3), left=True):
    positions, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (positions.flip(0) if left else positions) < lengths
    ids = torch.randint(3, 120, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def llama():
    torch.manual_seed(1)
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.2,
        **SIZES,
    )
    return transformers.LlamaForCausalLM(config).eval(), prompts()


def gpt2():
    torch.manual_seed(1)
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval(), prompts()


def experts():
    torch.manual_seed(1)
    config = transformers.MixtralConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        sliding_window=4,
        **SIZES,
    )
    return transformers.MixtralForCausalLM(config).eval(), prompts()


def t5():
    torch.manual_seed(1)
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0, **SIZES
    )
    return transformers.T5ForConditionalGeneration(config).eval(), prompts(left=False)


class Bigram(nn.Module):
    """A decoder with no library behind it."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = (
            nn.Embedding(50, 16),
            nn.GRU(16, 16, batch_first=True),
            nn.Linear(16, 50),
        )

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids))[0]), None


def plain_decoder():
    torch.manual_seed(0)
    return Bigram(), torch.randint(50, (2, 4))


def spoiled(layer, change):
    """Llama, with `change(result, tokens)` applied to a layer. `tokens` counts those that it has made."""
    model, batch = llama()
    made, module = [0], model.get_submodule(layer)

    class Counting(type(model)):
        def forward(self, input_ids=None, attention_mask=None, **rest):
            made[0] = attention_mask.shape[1] - batch["input_ids"].shape[1]
            return super().forward(input_ids=input_ids, attention_mask=attention_mask, **rest)

    class Spoiled(type(module)):
        def forward(self, x):
            return change(super().forward(x), made[0])

    model.__class__, module.__class__ = Counting, Spoiled
    return model, batch


def wrong_from(step=0, factor=1.5):
    """One layer is wrong without oneDNN, from that step on."""
    return spoiled(
        "model.layers.1.mlp.up_proj",
        lambda y, made: y * factor if made >= step and not torch.backends.mkldnn.enabled else y,
    )


def plain_tokens(model, batch, count, **options):
    made = model.generate(**batch, max_new_tokens=count, do_sample=False, **options)
    return made[:, -count:].tolist()


def plain_partings(a, b):
    """For each row of two lists of tokens: where they first differ, and how."""
    return [
        next(((n, (x, y)) for n, (x, y) in enumerate(zip(mine, theirs)) if x != y), (None, None))
        for mine, theirs in zip(a, b)
    ]


def partings(result):
    return [(row.first_difference, row.tokens) for row in result.generation]
