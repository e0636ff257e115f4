"""Fit a Weibull survival model with each update in a transaction that restores the state on failure."""

import contextlib
import copy
import hashlib

import torch
from torch import nn

torch.manual_seed(69)
model = nn.Linear(4, 2)
opt = torch.optim.Adam(model.parameters(), lr=0.02)
undone = []


@contextlib.contextmanager
def transaction(step):
    saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
    yield
    if not all(p.isfinite().all() for p in model.parameters()):
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
        undone.append(step)


for step in range(30):
    x = torch.randn(32, 4) * 0.5
    years = torch.empty(32).exponential_() * x[:, 0].exp() + 0.05
    if step == 12:
        years[7] = 0
    with transaction(step):
        log_scale, log_shape = model(x).unbind(1)
        z = (years.log() - log_scale) * log_shape.exp()
        loss = (z.exp() - z - log_shape).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    if step % 10 == 9:
        print(step, f"nll {loss.item():.5f}")
print("undone", undone)
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
