"""Fit a Poisson model, checking the weights at each epoch's end and rolling back to a snapshot if they are bad."""

import copy

import torch
from torch import nn

torch.manual_seed(12)
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters(), lr=0.03)
nn.init.constant_(model.weight, 0.3)


def shard(epoch):
    x = torch.randn(6, 32, 4)
    counts = torch.poisson((0.4 * x.sum(2, keepdim=True)).exp())
    if epoch == 2:
        x[5, 0] = 999.0  # placeholder row in the shard's last batch
    return zip(x, counts, strict=False)


for epoch in range(6):
    snapshot = copy.deepcopy((model.state_dict(), opt.state_dict()))
    for x, counts in shard(epoch):
        log_rate = model(x)
        rate = log_rate.exp()
        loss = (rate - counts * log_rate).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    if all(p.isfinite().all() for p in model.parameters()):
        print(epoch, f"{loss.item():.6f}")
    else:
        model.load_state_dict(snapshot[0])
        opt.load_state_dict(snapshot[1])
        print(epoch, "rolled back")
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
