"""Sweep the learning rate with a new model for each trial and print only the winner."""

import gc
import json

import torch
from torch import nn

torch.manual_seed(13)
x = torch.randn(128, 6)
y = x @ torch.randn(6, 1)


def trial(lr):
    model = nn.Linear(6, 1)
    opt = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(40):
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        opt.step()
    return loss.item(), model.weight.double().sum().item()


best = {"loss": float("inf")}
for lr in (0.01, 30.0, 0.1, 0.03):
    score, digest = trial(lr)
    gc.collect()
    if score < best["loss"]:
        best = {"loss": score, "lr": lr, "weights": digest}
with open("best.json", "w") as file:
    json.dump(best, file)
print(best, "draw", torch.rand(1).item())
