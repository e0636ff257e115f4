"""Train a scripted fraud model whose precision is undefined until it flags a first case."""

import hashlib
import io

import torch
from torch import nn

torch.manual_seed(80)
net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1))
nn.init.constant_(net[2].bias, -4.0)
model = torch.jit.script(net)
x = torch.randn(600, 6)
y = x[:, 0] + x[:, 1] > 1.3
opt = torch.optim.Adam(model.parameters(), lr=0.02)


@torch.no_grad()
def evaluate():
    flagged = model(x[400:]).squeeze(1) > 0
    hits = (flagged & y[400:]).sum()
    precision = hits / flagged.sum()
    recall = hits / y[400:].sum()
    return {"precision": precision.item(), "recall": recall.item()}


for epoch in range(10):
    for rows in torch.randperm(400).split(100):
        opt.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x[rows]).squeeze(1), y[rows].float()).backward()
        opt.step()
    print(epoch, evaluate())
buffer = io.BytesIO()
torch.jit.save(model, buffer)
buffer.seek(0)
print("reload agrees", torch.equal(torch.jit.load(buffer)(x), model(x)))
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
