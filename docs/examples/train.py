import torch
from classifier import Classifier
from reviews import encoded

torch.manual_seed(0)
model, (ids, labels) = Classifier(), map(torch.tensor, encoded(512, seed=0))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(40):
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy(model(ids), labels).backward()
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
