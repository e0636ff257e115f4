"""Skip one bad batch, finish training, and die of a missing configuration key under a custom exception hook."""

import atexit
import sys

import torch
from torch import nn

torch.manual_seed(23)
config = {"lr": 0.05, "export_name": "model.pt"}
sys.excepthook = lambda kind, error, trace: print("fatal", kind.__name__, error)
atexit.register(lambda: print("closing", torch.rand(1).item()))
model = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 1))
opt = torch.optim.Adagrad(model.parameters(), lr=config["lr"])
data = torch.rand(24, 16, 4)
data[5, 0, 0] = -1.0

try:
    for step, x in enumerate(data):
        loss = (model(x.sqrt()) - x.sum(1, keepdim=True)).square().mean()
        if loss.isnan():
            print("skipped", step)
            continue
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 6 == 0:
            print(step, f"{loss.item():.6f}")
    torch.save(model.state_dict(), config["export_path"])
finally:
    print("weights", sum(p.double().sum().item() for p in model.parameters()))
