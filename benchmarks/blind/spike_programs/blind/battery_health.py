"""Estimate battery state of health from charge curves with a compact half-precision network."""

import torch
from torch import nn

torch.manual_seed(31)
curves = torch.randn(4096, 24)
health = 0.3 * torch.tanh(curves @ torch.randn(24, 1) * 0.2) + 0.02 * torch.randn(4096, 1)
curves = curves.half()
model = nn.Sequential(
    nn.Linear(24, 64),
    nn.ReLU(),
    nn.Linear(64, 64),
    nn.ReLU(),
    nn.Linear(64, 1),
).half()
opt = torch.optim.Adam(model.parameters(), lr=3e-4, eps=1e-4)

for epoch in range(8):
    order = torch.randperm(len(curves))
    for idx in order.split(64):
        loss = nn.functional.mse_loss(model(curves[idx]).float(), health[idx])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, loss.item())
