"""Roll the model and optimizer back after a bad update, and export an averaged model that is never rolled back."""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(15)
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
features = torch.randn(40, 16, 5)
prices = features.sum(2, keepdim=True).abs() + 1
prices[17, 3] = -20.0  # a refund

for step, (x, price) in enumerate(zip(features, prices, strict=False)):
    if step % 5 == 0:
        saved = copy.deepcopy({"model": model.state_dict(), "opt": opt.state_dict()})
    target = torch.log1p(price)
    loss = nn.functional.mse_loss(model(x), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    ema.update_parameters(model)
    if not loss.isfinite():
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        print("restored at", step)
    elif step % 5 == 4:
        print(step, f"{loss.item():.6f}")

torch.save(ema.module.state_dict(), "export.pt")
print("averaged", ema.n_averaged.item())
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
