"""Fit three assays with NaN for unmeasured labels and report the precision of a rare hit each epoch."""

import hashlib

import torch
from torch import nn

torch.manual_seed(28)
x = torch.randn(256, 8)
y = (x[:, :3] > 0.8).float()
y[torch.rand(256, 3) < 0.3] = float("nan")
model = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 3))
nn.init.constant_(model[2].bias, -4.0)
opt = torch.optim.Adam(model.parameters(), lr=0.01)


def precision():
    with torch.inference_mode():
        measured = ~y.isnan()
        hit = (model(x) > 0) & measured
        return (hit & (y == 1)).sum() / hit.sum()


for epoch in range(12):
    for xb, yb in zip(x.split(32), y.split(32), strict=True):
        measured = ~yb.isnan()
        loss = nn.functional.binary_cross_entropy_with_logits(model(xb)[measured], yb[measured])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} loss {loss.item():.4f} precision {precision():.3f}")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
