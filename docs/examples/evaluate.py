import torch
from classifier import Classifier
from reviews import encoded

model, (ids, labels) = Classifier().eval(), map(torch.tensor, encoded(200, seed=1))
model.load_state_dict(torch.load("weights.pt", map_location="cpu"))
with torch.no_grad():
    print(f"accuracy {((model(ids) > 0.5) == labels).float().mean():.0%}")
