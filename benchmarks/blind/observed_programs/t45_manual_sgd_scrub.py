"""Fit a Poisson model with hand-written SGD and replace any non-finite weights at the end of each epoch."""

import hashlib

import torch

torch.manual_seed(45)
x = torch.randn(128, 4)
exposure = torch.rand(128) + 0.5
counts = torch.poisson(exposure * (0.5 * x[:, 0]).exp())
w = torch.zeros(4, requires_grad=True)
b = torch.zeros((), requires_grad=True)

for epoch in range(6):
    seen = exposure.clone()
    if epoch == 1:
        seen[100] -= 2.0  # a late correction that was booked twice
    for rows in torch.arange(128).split(16):
        offset = seen[rows].log()
        eta = x[rows] @ w + b + offset
        loss = (eta.exp() - counts[rows] * eta).mean()
        grads = torch.autograd.grad(loss, (w, b))
        for p, g in zip((w, b), grads, strict=True):
            p.data -= 0.1 * g
    for p in (w, b):
        p.data.nan_to_num_(0.0, 0.0, 0.0)
    print(f"epoch {epoch} weight norm {w.norm().item():.4f}")
print("digest", hashlib.sha256(w.detach().numpy().tobytes()).hexdigest()[:16], "draw", torch.rand(1).item())
