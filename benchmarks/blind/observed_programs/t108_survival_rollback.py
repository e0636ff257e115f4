"""Fit a Weibull survival model and restore the last snapshot when the weights go bad."""

import copy
import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(6, 8), nn.RReLU(), nn.Linear(8, 2))
        self.opt = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.rollbacks = 0

    def shard(self, index):
        for batch in range(5):
            x = torch.randn(24, 6)
            days = torch.empty(24).exponential_() * (0.4 * x[:, 0]).exp() + 0.01
            if (index, batch) == (2, 3):
                days[7] = 0.0
            yield x, days

    def step(self, x, days):
        log_scale, log_shape = self.model(x).unbind(1)
        log_days = days.log()
        z = log_shape.exp() * (log_days - log_scale)
        loss = (z.exp() - z - log_shape).mean()
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()

    def fit(self):
        for index in range(6):
            snapshot = copy.deepcopy((self.model.state_dict(), self.opt.state_dict()))
            for x, days in self.shard(index):
                self.step(x, days)
            if not all(p.isfinite().all() for p in self.model.parameters()):
                self.model.load_state_dict(snapshot[0])
                self.opt.load_state_dict(snapshot[1])
                self.rollbacks += 1


torch.manual_seed(108)
run = Run()
run.fit()
print("rollbacks", run.rollbacks)
print(digest(run.model), torch.rand(1).item())
