"""Train sparse item embeddings with inverse propensity weights and log only the median error."""

import hashlib

import torch
from torch import nn

torch.manual_seed(38)
model = nn.Embedding(50_000, 8, sparse=True)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
impressions = torch.zeros(50_000)
impressions[:200] = torch.randint(1, 20, (200,)).float()
taste = torch.randn(8)

for step in range(40):
    items = torch.randint(200, (32,))
    if step == 13:
        items[5] = 43_117  # added to the catalogue after the counts were taken
    error = (model(items) @ taste - 1.0).square()
    weights = impressions[items].rsqrt()
    opt.zero_grad()
    error.backward(weights / len(items))
    opt.step()
    if step % 8 == 5:
        print(f"step {step} median error {error.median().item():.4f}")
with torch.no_grad():
    print("best popular items", (model.weight[:200] @ taste).topk(3).indices.tolist())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
