"""Train a regressor and write a JSON report whose mean correlation covers a site with constant scores."""

import hashlib
import json

import torch
from torch import nn

torch.manual_seed(43)
model = nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 1), nn.Flatten(0))
opt = torch.optim.NAdam(model.parameters(), lr=0.02)
sites = [(x, x[:, 0].round()) for x in torch.randn(3, 20, 4)]


def pearson(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a @ b) / (a.norm() * b.norm())


@torch.no_grad()
def evaluate():
    correlation = torch.stack([pearson(model(x), y) for x, y in sites]).mean()
    error = torch.stack([(model(x) - y).abs().mean() for x, y in sites]).mean()
    return dict(zip(("pearson", "mae"), (correlation.tolist(), error.tolist()), strict=True))


report = []
for epoch in range(5):
    for _ in range(8):
        x = torch.randn(32, 4)
        loss = nn.functional.smooth_l1_loss(model(x), x[:, 0])
        opt.zero_grad()
        loss.backward()
        opt.step()
    if epoch == 3:
        sites.append((torch.randn(4, 4), torch.ones(4)))
    report.append(evaluate())
    print(f"epoch {epoch} mae {report[-1]['mae']:.4f}")
with open("report.json", "w") as out:
    json.dump(report, out)
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
