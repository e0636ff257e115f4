"""Train with a forward pass that draws from four random streams and updates a replay queue, and skip bad losses."""

import collections
import hashlib
import itertools
import random

import numpy as np
import torch
from torch import nn

torch.manual_seed(26)
random.seed(26)
rng = np.random.default_rng(26)
noise = torch.Generator().manual_seed(260)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 24), nn.Dropout(0.2), nn.GELU(), nn.Linear(24, 1))
        self.replay = collections.deque(maxlen=5)
        self.calls = itertools.count(1)

    def forward(self, x):
        call = next(self.calls)
        self.replay.append(x.detach())
        lam = float(rng.beta(8, 1))
        x = lam * x + (1 - lam) * random.choice(self.replay)
        with open("augment.log", "a") as log:
            log.write(f"{call} {lam:.6f}\n")
        return self.body(x + torch.randn(x.shape, generator=noise) / (10 + call)).squeeze(1)


def batches():
    for step in range(24):
        x = torch.randn(16, 6)
        price = (x[:, 0] * 0.5 + 2).exp()
        if step in (7, 16):
            price[3] *= -1  # a refund
        yield x, price


model = Net()
activations = []
model.body[2].register_forward_hook(lambda module, args, out: activations.append(out.mean().item()))
opt = torch.optim.AdamW(model.parameters(), lr=0.02)
for step, (x, price) in enumerate(batches()):
    target = torch.log(price)
    loss = nn.functional.mse_loss(model(x), target)
    if not torch.isfinite(loss):
        print("skip", step)
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
print(len(activations), sum(activations), next(model.calls), random.random(), rng.random())
print(torch.rand(1, generator=noise).item())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
