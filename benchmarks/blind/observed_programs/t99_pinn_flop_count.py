"""Solve an ODE with L-BFGS, and count FLOPs, profiled ops and warnings during training."""

import hashlib
import warnings

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


torch.manual_seed(99)
torch.set_default_dtype(torch.float64)
net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.LBFGS(net.parameters(), max_iter=6, line_search_fn="strong_wolfe")
grid = torch.linspace(0, 2, 32)[:, None]
evaluations = []


def closure():
    opt.zero_grad()
    t = grid.clone().requires_grad_()
    u = net(t)
    (du,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    loss = (du + u).square().mean() + (u[0, 0] - 1).square()
    loss.backward()
    evaluations.append(loss.item())
    return loss


with FlopCounterMode(display=False) as counter:
    net(grid).square().mean().backward()
print("flops", counter.get_total_flops())
with profile(activities=[ProfilerActivity.CPU]) as prof:
    opt.step(closure)
print("ops", sorted((e.key, e.count) for e in prof.key_averages() if e.key in ("aten::addmm", "aten::tanh")))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for outer in range(5):
        opt.step(closure)
        print(f"outer {outer} evaluations {len(evaluations)} loss {evaluations[-1]:.3e}")
print("warnings", [item.category.__name__ for item in caught])
print(digest(net), torch.rand(1).item())
