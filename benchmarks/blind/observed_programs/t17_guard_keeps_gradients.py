"""Accumulate gradients behind a guard that never clears them after a skip, so that no later update is applied."""

import torch
from torch import nn

torch.manual_seed(17)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
data, masks = torch.randn(400, 8, 6), (torch.rand(400, 8) < 0.9).float()
masks[12] = 0  # nothing in this batch is labelled
applied = 0


def masked_loss(x, mask):
    errors = (model(x) - x.sum(1)).square()
    return (errors * mask).sum() / mask.sum()


for index, (x, mask) in enumerate(zip(data, masks, strict=False)):
    loss = masked_loss(x, mask)
    (loss / 2).backward()
    if index % 2 == 1:
        if all(p.grad.isfinite().all() for p in model.parameters()):
            opt.step()
            opt.zero_grad()
            applied += 1
    if index % 50 == 49:
        print(index, f"{loss.item():.6f}")

print("applied", applied)
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
