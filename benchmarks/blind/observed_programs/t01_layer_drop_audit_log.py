"""Train with stochastic depth, activation hooks and an audit file, leaving out batches with a non-finite loss."""

import collections
import itertools
import logging
import random
import sys

import numpy as np
import torch
from torch import nn

random.seed(0), np.random.seed(0), torch.manual_seed(0)
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s %(message)s")
audit, call_ids = open("audit.log", "w"), itertools.count()
usage, recent = collections.Counter(), collections.deque(maxlen=50)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.1)) for _ in range(3))
        self.head = nn.Linear(6, 1)
        self.noise, self.jitter, self.rows = torch.Generator().manual_seed(1), np.random.default_rng(2), 0

    def forward(self, counts):
        self.rows += len(counts)
        kept = [i for i in range(3) if random.random() > 0.2]
        usage.update(kept)
        audit.write(f"call {next(call_ids)} blocks {kept}\n")
        logging.info("forward with blocks %s", kept)
        h = torch.log(counts)
        h = h + torch.randn(h.shape, generator=self.noise) * self.jitter.uniform(0, 0.05)
        for i in kept:
            h = h + self.blocks[i](h)
        return self.head(h)


model = Net()
model.head.register_forward_hook(lambda module, args, out: recent.append(tuple(out.shape)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
data = torch.rand(20, 16, 6) + 0.5
data[7, 3, 2] = -1.0  # the export writes -1 for a missing count
for step, x in enumerate(data):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.mean(1, keepdim=True))
    if not torch.isfinite(loss):
        logging.warning("left out batch %d", step)
        continue
    loss.backward()
    opt.step()
    print(step, f"{loss.item():.6f}")
audit.close()
print(model.rows, sorted(usage.items()), len(recent), next(call_ids), len(open("audit.log").readlines()))
print("weights", sum(p.double().sum().item() for p in model.parameters()))
print(random.random(), model.jitter.random(), torch.rand(1, generator=model.noise).item(), torch.rand(1).item())
