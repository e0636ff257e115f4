"""Sweep learning rates for a crop yield model and keep the trial with the lowest loss."""

import hashlib
import math

import torch
from torch import nn

torch.manual_seed(92)
weather = torch.randn(80, 6) * 2
harvest = weather[:, :2].sum(1, keepdim=True) + 0.1 * torch.randn(80, 1)


def trial(rate):
    net = nn.Sequential(nn.Linear(6, 10), nn.LeakyReLU(), nn.Linear(10, 1))
    opt = torch.optim.SGD(net.parameters(), lr=rate, momentum=0.9, foreach=True)
    for _ in range(25):
        opt.zero_grad()
        loss = nn.functional.mse_loss(net(weather), harvest)
        loss.backward()
        opt.step()
    return loss.item(), net


best, model, chosen = math.inf, None, None
for rate in (0.001, 3.0, 0.01, 0.02):
    score, candidate = trial(rate)
    if score < best:
        best, model, chosen = score, candidate, rate
print("chosen rate", chosen, f"loss {best:.5f}")
torch.save(model, "yield_model.pt")
model = torch.load("yield_model.pt", weights_only=False)
print("attributes", sorted(vars(model)))
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
