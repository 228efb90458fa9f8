"""Hugging Face's Trainer on a tiny BERT. The argument names a mistake."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

mistake = sys.argv[1]
torch.backends.mkldnn.enabled = mistake != "other kernels"
torch.manual_seed(0)
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
if mistake.startswith("batches of"):  # rows of any length, and no dropout, which each batch would draw anew
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
config = BertConfig(vocab_size=50, num_labels=4, initializer_range=0.2, **sizes)
model = BertForSequenceClassification(config)
model.accepts_loss_kwargs = False  # Trainer then divides each batch's loss by their number
ids, labels = torch.randint(0, 50, (32, 6)), torch.randint(0, 4, (32,))
if mistake == "labels":
    labels = torch.tensor([2, 0, 3, 1])[labels]
if mistake == "head":
    torch.nn.init.normal_(model.classifier.weight, std=0.2)

size = int(mistake.split()[2]) if mistake.startswith("batches of") else 4


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(
        [row["input_ids"] for row in rows], batch_first=True, padding_value=-1
    )
    labels = torch.stack([row["labels"] for row in rows])
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}


class Undivided(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (8 // size)


arguments = TrainingArguments(
    "output",
    max_steps=4,
    per_device_train_batch_size=size,
    gradient_accumulation_steps=8 // size,
    learning_rate=2e-3 if mistake == "learning rate" else 1e-3,
    max_grad_norm=0.1 if mistake == "clipping" else 0.5,
    lr_scheduler_type="cosine",
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
rows = [{"input_ids": ids[n, : 2 + n % 5], "labels": labels[n]} for n in range(32)]
kind = Undivided if mistake.endswith("undivided") else Trainer
kind(model, arguments, train_dataset=rows, data_collator=collate).train()
