"""Train a Cox model and validate it on a different hospital after each epoch."""

import copy
import hashlib
import math

import torch
from torch import nn


def cohort(size, event_rate):
    x = torch.randn(size, 5)
    days = torch.empty(size).exponential_() / x[:, 0].exp()
    return x[days.argsort(descending=True)], (torch.rand(size) < event_rate).float()


def cox_loss(risk, event):
    partial = (risk - risk.logcumsumexp(0)) * event
    return -partial.sum() / event.sum()


torch.manual_seed(87)
model = nn.Sequential(nn.Linear(5, 8), nn.SELU(), nn.AlphaDropout(0.05), nn.Linear(8, 1), nn.Flatten(0))
opt = torch.optim.Adamax(model.parameters(), lr=0.03)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=1)
hospitals = [cohort(30, rate) for rate in (0.6, 0.5, 0.0, 0.7, 0.6, 0.5)]
best, best_model = math.inf, None
for epoch, (held_x, held_event) in enumerate(hospitals):
    model.train()
    for _ in range(5):
        x, event = cohort(48, 0.6)
        opt.zero_grad()
        cox_loss(model(x), event).backward()
        opt.step()
    model.eval()
    with torch.inference_mode():
        score = float(cox_loss(model(held_x), held_event).numpy())
    plateau.step(score)
    if score < best:
        best, best_model = score, copy.deepcopy(model)
    print(epoch, f"best {best:.4f}", opt.param_groups[0]["lr"])
weights = b"".join(t.detach().numpy().tobytes() for t in best_model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
