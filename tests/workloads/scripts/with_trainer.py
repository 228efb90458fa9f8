"""Hugging Face's Trainer on a tiny BERT. The argument names a mistake."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

mistake = sys.argv[1]
torch.backends.mkldnn.enabled = mistake != "other kernels"
torch.manual_seed(0)
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
config = BertConfig(vocab_size=50, num_labels=4, initializer_range=0.2, **sizes)
model = BertForSequenceClassification(config)
ids, labels = torch.randint(0, 50, (32, 6)), torch.randint(0, 4, (32,))
if mistake == "labels":
    labels = torch.tensor([2, 0, 3, 1])[labels]
if mistake == "head":
    torch.nn.init.normal_(model.classifier.weight, std=0.2)

arguments = TrainingArguments(
    "output",
    max_steps=4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=2e-3 if mistake == "learning rate" else 1e-3,
    max_grad_norm=0.1 if mistake == "clipping" else 0.5,
    lr_scheduler_type="cosine",
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
rows = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels)]
Trainer(model, arguments, train_dataset=rows).train()
