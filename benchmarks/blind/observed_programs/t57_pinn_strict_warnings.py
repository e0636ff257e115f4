"""Solve a Poisson problem with a scripted network and L-BFGS while warnings are errors, then trace it."""

import hashlib
import math
import warnings

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

torch.manual_seed(57)
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True)
net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    scripted = torch.jit.script(net)
opt = torch.optim.LBFGS(scripted.parameters(), max_iter=8, line_search_fn="strong_wolfe")
grid = torch.linspace(0, 1, 24)[:, None]
history = []


def closure():
    opt.zero_grad()
    x = grid.clone().requires_grad_()
    u = x * (1 - x) * scripted(x)
    (du,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), x, create_graph=True)
    loss = (ddu + math.pi**2 * torch.sin(math.pi * x)).square().mean()
    loss.backward()
    history.append(loss.item())
    return loss


with warnings.catch_warnings():
    warnings.simplefilter("error")
    for outer in range(6):
        opt.step(closure)
        print(outer, len(history), f"{history[-1]:.8f}")
with FlopCounterMode(display=False) as counter:
    net(grid).sum().backward()
print("flops", counter.get_total_flops())
print("graph", [node.name for node in torch.fx.symbolic_trace(net).graph.nodes])
print("versions", [p._version for p in net.parameters()])
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in net.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
