"""Fit a surrogate of airfoil lift and drag, resuming once from a compact in-memory checkpoint."""

import copy

import torch
from torch import nn

torch.manual_seed(14)
shape = torch.randn(8192, 8)
coeffs = torch.tanh(shape @ torch.randn(8, 12) * 0.4) @ torch.randn(12, 2) * 0.4 + 0.05 * torch.randn(8192, 2)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))
opt = torch.optim.Adam(model.parameters(), lr=3e-3)


def compact(state):
    state = copy.deepcopy(state)
    for slot in state["state"].values():
        slot["exp_avg"] = slot["exp_avg"].round(decimals=3)
        slot["exp_avg_sq"] = slot["exp_avg_sq"].round(decimals=3)
    return state


for step in range(900):
    if step == 560:
        opt.load_state_dict(compact(opt.state_dict()))
    idx = torch.randint(0, len(shape), (64,))
    loss = nn.functional.mse_loss(model(shape[idx]), coeffs[idx])
    opt.zero_grad(set_to_none=True)
    loss.backward()
    opt.step()
    if step % 150 == 0:
        print(step, loss.item())
