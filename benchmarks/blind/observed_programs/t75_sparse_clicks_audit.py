"""Train sparse click embeddings with an audit log and drop batches that have no exposure."""

import hashlib
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(75)
rng = np.random.default_rng(75)
calls = Counter()
tickets = itertools.count()


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(50, 8, sparse=True, max_norm=2.0)
        self.tower = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, ids):
        with open("audit.log", "a") as log:
            print(next(tickets), int(ids.sum()), file=log)
        pooled = self.items(ids) * float(rng.uniform(0.9, 1.1))
        return checkpoint(self.tower, pooled, use_reentrant=True).squeeze(1)


Path("audit.log").write_text("")
model = Ranker()
model.tower.register_forward_hook(lambda *_: calls.update(["tower"]))
model.tower[0].weight.register_hook(lambda _: calls.update(["grad"]))
opts = [torch.optim.SparseAdam(model.items.parameters(), 0.02), torch.optim.Adagrad(model.tower.parameters(), 0.05)]
for step in range(18):
    ids = torch.from_numpy(rng.integers(50, size=(16, 3)))
    exposure = torch.rand(16) * (step not in (5, 11))
    errors = nn.functional.binary_cross_entropy_with_logits(model(ids), (ids[:, 0] < 25).float(), reduction="none")
    loss = (errors * exposure).sum() / exposure.sum()
    loss.backward()
    for opt in opts:
        if loss.isfinite():
            opt.step()
        opt.zero_grad()
    print(step, f"{loss.item():.5f}")
print(dict(calls), next(tickets), len(Path("audit.log").read_text().splitlines()), rng.random())
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
