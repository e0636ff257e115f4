"""Forecast a sensor stream with truncated backpropagation and a guard on the gradient norm."""

import hashlib
from collections import deque

import torch
from torch import nn

torch.manual_seed(63)
series = torch.sin(torch.arange(641) * 0.2) + 0.1 * torch.randn(641)
series[368:376] = 0.0
cell, head = nn.GRU(1, 12), nn.Linear(12, 1)
weights = [*cell.parameters(), *head.parameters()]
opt = torch.optim.Adam(weights, lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 80)
hidden, recent = None, deque(maxlen=10)
for step in range(80):
    window = series[step * 8 : step * 8 + 8, None]
    following = series[step * 8 + 1 : step * 8 + 9, None]
    window = window / window.abs().max()
    output, hidden = cell(window, hidden)
    hidden = hidden.detach()
    loss = nn.functional.smooth_l1_loss(head(output), following)
    loss.backward()
    if nn.utils.clip_grad_norm_(weights, 1.0) < 100:
        recent.append(loss.item())
    else:
        opt.zero_grad()
    opt.step()
    opt.zero_grad()
    schedule.step()
    if step % 10 == 9:
        print(step, f"smoothed loss {sum(recent) / len(recent):.4f} lr {schedule.get_last_lr()[0]:.5f}")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in weights))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
