"""Train a graph network and validate on daily snapshots, keeping the best checkpoint."""

import hashlib

import torch
from torch import nn

torch.manual_seed(64)
nodes = torch.arange(30)
features = torch.randn(30, 6)
labels = (features.roll(1, 0)[:, 0] + features[:, 0] > 0).long()
edges = torch.cat([torch.stack([nodes.roll(1), nodes]), torch.stack([nodes.roll(-1), nodes])], 1)


class Sage(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(12, 16), nn.ELU(), nn.Dropout(0.1), nn.Linear(16, 2))

    def forward(self, x, edges):
        source, target = edges
        total = torch.zeros_like(x).index_add_(0, target, x[source])
        mean = total / torch.bincount(target, minlength=len(x))[:, None]
        return self.mix(torch.cat([x, mean], 1))


@torch.inference_mode()
def validate(day):
    model.eval()
    snapshot = edges[:, edges[1] != 26] if day == 3 else edges
    return nn.functional.cross_entropy(model(features, snapshot)[20:], labels[20:])


model = Sage()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
best = float("inf")
for day in range(8):
    model.train()
    for _ in range(4):
        opt.zero_grad()
        nn.functional.cross_entropy(model(features, edges)[:20], labels[:20]).backward()
        opt.step()
    if (score := validate(day)) < best:
        best = score
        torch.save(model.state_dict(), "best.pt")
    print("day", day, f"best {best:.5f}")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
