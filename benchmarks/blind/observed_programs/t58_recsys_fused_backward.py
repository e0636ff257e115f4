"""Train a sparse recommender with updates inside backward and a buffer pool that refills on release."""

import gc
import hashlib
import weakref

import torch
from torch import nn

torch.manual_seed(58)
gc.disable()
items = nn.EmbeddingBag(60, 8, sparse=True, max_norm=2.0)
tower = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))
optimizers = {p: torch.optim.Adam([p], lr=0.02) for p in tower.parameters()}
optimizers[items.weight] = torch.optim.SparseAdam([items.weight], lr=0.05)
pool, allocated = [], []


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


def batches(count):
    for _ in range(count):
        if not pool:
            allocated.append(len(allocated))
            pool.append(torch.empty(16, 4, dtype=torch.long))
        storage = pool.pop()
        batch = storage.random_(60).view(16, 4)
        weakref.finalize(batch, pool.append, storage)
        yield batch


def train(batch):
    clicked = (batch < 30).float().mean(1, keepdim=True)
    loss = nn.functional.binary_cross_entropy_with_logits(tower(items(batch)), clicked)
    loss.backward()
    return loss.item()


for parameter in optimizers:
    parameter.register_post_accumulate_grad_hook(update)
for step, value in enumerate(map(train, batches(40))):
    if step % 10 == 9:
        print(step, f"{value:.5f}", "buffers allocated", len(allocated), "free", len(pool))
print("collector enabled", gc.isenabled(), "gradients left", sum(p.grad is not None for p in optimizers))
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in optimizers))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
