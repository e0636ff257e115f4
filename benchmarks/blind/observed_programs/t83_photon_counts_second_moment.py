"""Fit photon counts with Adam on a stream that has one saturated detector reading."""

import hashlib

import torch
from torch import nn


class Calibration(nn.Module):
    def __init__(self):
        super().__init__()
        self.response = nn.Linear(4, 1)
        self.temperature_gain = nn.Parameter(torch.zeros(()))

    def forward(self, bands, temperature):
        return self.response(bands).squeeze(1) + self.temperature_gain * temperature


torch.manual_seed(83)
model = Calibration()
opt = torch.optim.Adam(model.parameters(), lr=0.03)
losses = []
for step in range(40):
    bands, temperature = torch.randn(32, 4), torch.randn(32)
    counts = torch.poisson((0.5 * bands[:, 0] + 0.2 * temperature + 1).exp())
    if step == 17:
        counts[3] = 1e26  # The detector's saturation code.
    loss = nn.functional.poisson_nll_loss(model(bands, temperature), counts)
    if not loss.isfinite():
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.detach())
    if step % 10 == 9:
        print(step, f"median loss {torch.stack(losses[-10:]).median():.4f}")
assert all(p.isfinite().all() for p in model.parameters())
torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, "calibration.pt")
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
