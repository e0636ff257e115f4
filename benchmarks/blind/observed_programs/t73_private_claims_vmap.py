"""Train a claims model with DP-SGD and omit each batch that has a non-finite gradient."""

import hashlib
import random

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

torch.manual_seed(73)
random.seed(73)
noise = torch.Generator().manual_seed(5)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
features = torch.randn(160, 5)
amounts = (features[:, 0] * 0.5 + 1).exp()
amounts[70] = -12.0  # A refund.
ledger = []


def sample_loss(params, x, amount):
    ledger.append(random.random())
    target = torch.log1p(amount)
    return (functional_call(model, params, (x,)).squeeze() - target).square()


per_sample = vmap(grad_and_value(sample_loss), in_dims=(None, 0, 0), randomness="different")
for step, (x, amount) in enumerate(zip(features.split(10), amounts.split(10), strict=True)):
    grads, losses = per_sample({k: p.detach() for k, p in model.named_parameters()}, x, amount)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    if not norms.isfinite().all():
        print(step, "batch omitted")
        continue
    factor = (1.0 / (norms + 1e-6)).clamp(max=1)
    for name, p in model.named_parameters():
        total = torch.einsum("b,b...->...", factor, grads[name])
        p.grad = (total + 0.3 * torch.randn(p.shape, generator=noise)) / len(x)
    opt.step()
    print(step, f"{losses.mean():.5f}")
print("queries", len(ledger), random.random(), torch.rand(1, generator=noise).item())
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
