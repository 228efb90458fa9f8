"""Lightning on a module that has no `forward`. The argument names a mistake."""

import sys

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

mistake = sys.argv[1]
torch.backends.mkldnn.enabled = mistake != "other kernels"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Dropout(0.1))
        self.classifier = nn.Linear(48, 4)

    def training_step(self, batch, index):
        return F.cross_entropy(self.classifier(self.body(batch[0])), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-3 if mistake == "learning rate" else 1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


torch.manual_seed(0)
model = Classifier()
rows, labels = torch.randn(32, 3, 8), torch.randint(0, 4, (32,))
if mistake == "labels":
    labels = torch.tensor([2, 0, 3, 1])[labels]
if mistake == "head":
    with torch.random.fork_rng():
        model.classifier.reset_parameters()

trainer = lightning.Trainer(
    max_steps=4,
    accumulate_grad_batches=2,
    gradient_clip_val=0.1 if mistake == "clipping" else 0.5,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
batches = DataLoader(TensorDataset(rows, labels), batch_size=4)
trainer.fit(model, batches, batches)
