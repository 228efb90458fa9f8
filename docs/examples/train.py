import torch
from classifier import Classifier, encoded

torch.manual_seed(0)
model, (ids, labels) = Classifier(), encoded(512, seed=0)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(40):
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy(model(ids), labels).backward()
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
