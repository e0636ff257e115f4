"""Solve an ODE with Adam and then L-BFGS, reporting each parameter's spread, which is undefined for one element."""

import warnings

import torch
from torch import nn

warnings.filterwarnings("ignore", message=".*degrees of freedom.*")
torch.manual_seed(6)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()
grid = torch.linspace(0, 2, 40, dtype=torch.float64)[:, None].requires_grad_()
evaluations = 0


def closure():
    global evaluations
    evaluations += 1
    net.zero_grad()
    u = net(grid)
    (slope,) = torch.autograd.grad(u.sum(), grid, create_graph=True)
    loss = (slope + u).square().mean() + (u[0, 0] - 1).square()
    loss.backward()
    return loss


def report(label, loss):
    print(label, f"{loss.item():.8f}", evaluations)
    for name, p in net.named_parameters():
        print(f"  {name} mean {p.mean().item():.5f} std {p.std().item():.5f}")


adam = torch.optim.Adam(net.parameters(), lr=1e-2)
for _step in range(30):
    loss = adam.step(closure)
report("adam", loss)
lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=8, line_search_fn="strong_wolfe")
for _step in range(4):
    report("lbfgs", lbfgs.step(closure))
print("grid gradient", grid.grad.sum().item(), "draw", torch.rand(1).item())
