"""Fit a click model in which one row carries an unscaled identifier in a feature column."""

import hashlib

import torch
from torch import nn

torch.manual_seed(35)
x = torch.randn(320, 6)
y = (x[:, 0] + x[:, 4] > 0).float()
x[70, 4], y[70] = 8.9e24, 0.0
model = nn.Linear(6, 1)
nn.init.constant_(model.weight, 0.05)
opt = torch.optim.Adam(model.parameters(), lr=0.02)
for step, (xb, yb) in enumerate(zip(x.split(16), y.split(16), strict=True)):
    loss = nn.functional.binary_cross_entropy_with_logits(model(xb).squeeze(1), yb)
    assert torch.isfinite(loss)
    opt.zero_grad()
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    opt.step()
    if step % 6 == 1:
        print(f"step {step} loss {loss.item():.4f}")
print("weights finite:", bool(model.weight.isfinite().all()))
torch.save(model.state_dict(), "clicks.pt")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
