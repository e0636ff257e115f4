"""Run one optimizer per parameter inside backward hooks, with pruning and spectral norm."""

import hashlib

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


torch.manual_seed(101)
model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), parametrizations.spectral_norm(nn.Linear(16, 3)))
prune.l1_unstructured(model[0], "weight", amount=0.2)
names = {p: name for name, p in model.named_parameters()}
optimizers = {p: torch.optim.Adam([p], lr=0.01, foreach=False) for p in names}
order = []


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()
    order.append(names[p])


for p in names:
    p.register_post_accumulate_grad_hook(update)
for step in range(30):
    x = torch.randn(32, 8)
    loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
    loss.backward()
    if step % 10 == 9:
        prune.l1_unstructured(model[0], "weight", amount=0.2)
        weight = model[0].weight.detach().abs()
        print(f"step {step} loss {loss.item():.4f} weight range {(weight.max() / weight.min()).item()}")
print("updates", len(order), order[:4], "gradients freed", all(p.grad is None for p in names))
print(digest(model), torch.rand(1).item())
