import torch
from nets import pooled

model, batch = pooled()
torch.save(model, "model.pt")
torch.save(batch, "batch.pt")
torch.onnx.export(model.eval(), (batch,), "model.onnx", dynamo=False)
