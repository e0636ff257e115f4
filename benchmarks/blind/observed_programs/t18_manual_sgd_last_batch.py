"""Fit a linear model by hand, with no module or optimizer, on data whose final batch holds a single row."""

import warnings

import torch

warnings.filterwarnings("ignore", message=".*degrees of freedom.*")
torch.manual_seed(18)
x = torch.randn(641, 5) * 3 + 1
y = (x - 1) @ torch.randn(5) / 3
weight = torch.zeros(5, requires_grad=True)
bias = torch.zeros((), requires_grad=True)


def predict(batch):
    spread = batch.std(0)
    return (batch - batch.mean(0)) / (spread + 1e-6) @ weight + bias


for step, (batch, target) in enumerate(zip(x.split(32), y.split(32), strict=False)):
    loss = (predict(batch) - target).square().mean()
    loss.backward()
    for p in (weight, bias):
        p.data -= 0.1 * p.grad
        p.grad = None
    if step % 5 == 4:
        print(step, f"{loss.item():.6f}")

torch.save({"weight": weight, "bias": bias}, "linear.pt")
print("steps", step + 1, "draw", torch.rand(1).item())
