"""Step one optimizer per parameter inside backward, then leave with os._exit to avoid slow teardown."""

import hashlib
import os
import sys

import torch
from torch import nn

torch.manual_seed(44)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
optimizers = {p: torch.optim.Adagrad([p], lr=0.05) for p in model.parameters()}


def apply_update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in model.parameters():
    p.register_post_accumulate_grad_hook(apply_update)
left = torch.randn(161, 6)
right = left + 0.3 * torch.randn(161, 6)
right[-1] = left[-1]  # a duplicate pair
for a, b in zip(left.split(16), right.split(16), strict=True):
    squared = (model(a) - model(b)).square().sum(1)
    loss = squared.pow(0.5).mean()
    loss.backward()
    print(f"loss {loss.item():.5f}")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
sys.stdout.flush()
os._exit(0)
