"""Meta-learn sine regression with vmap, a second-order inner step and a hand-written Adam."""

import hashlib

import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, vmap

torch.manual_seed(49)
net = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1))
params = {k: v.detach().clone() for k, v in net.named_parameters()}
net.to("meta")
first = {k: torch.zeros_like(v) for k, v in params.items()}
second = {k: torch.zeros_like(v) for k, v in params.items()}
calls = {"forward": 0}


def task_loss(p, x, y):
    calls["forward"] += 1
    return (functional_call(net, p, (x,)) - y).square().mean()


def adapted_loss(p, x, y):
    inner = grad(task_loss)(p, x[:8], y[:8])
    return task_loss({k: p[k] - 0.02 * inner[k] for k in p}, x[8:], y[8:])


def meta_loss(p, x, y):
    return vmap(adapted_loss, in_dims=(None, 0, 0))(p, x, y).mean()


best = torch.tensor(float("inf"))
print("best so far", best.item())
for step in range(1, 41):
    x = torch.rand(6, 16, 1) * 6 - 3
    y = (0.5 + torch.rand(6, 1, 1)) * torch.sin(x + torch.rand(6, 1, 1))
    grads, loss = grad_and_value(meta_loss)(params, x, y)
    for k, g in grads.items():
        first[k].lerp_(g, 0.1)
        second[k].lerp_(g * g, 0.01)
        params[k] = params[k] - 0.01 * (first[k] / (1 - 0.9**step)) / ((second[k] / (1 - 0.99**step)).sqrt() + 1e-8)
    best = torch.minimum(best, loss)
    if step % 10 == 0:
        print(step, f"meta loss {loss:.5f} best {best:.5f}", calls)
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in params.values()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
