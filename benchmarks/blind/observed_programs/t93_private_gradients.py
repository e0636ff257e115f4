"""Train with differential privacy: per-sample gradients, Poisson sampling and a noise generator."""

import hashlib

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


torch.manual_seed(93)
noise = torch.Generator().manual_seed(1)
x = torch.randn(200, 10)
y = (x[:, 0] + x[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
calls = 0


def sample_loss(params, row, label):
    global calls
    calls += 1
    return nn.functional.cross_entropy(functional_call(model, params, (row[None],)), label[None])


per_sample = vmap(grad_and_value(sample_loss), in_dims=(None, 0, 0), randomness="different")
for step in range(30):
    chosen = torch.rand(200, generator=noise) < 0.15
    grads, losses = per_sample({k: p.detach() for k, p in model.named_parameters()}, x[chosen], y[chosen])
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    factor = (1.0 / (norms + 1e-6)).clamp(max=1.0)
    for name, p in model.named_parameters():
        total = torch.einsum("b,b...->...", factor, grads[name])
        p.grad = (total + 0.8 * torch.randn(p.shape, generator=noise)) / 30
    opt.step()
    if step % 6 == 0:
        print(f"step {step} rows {int(chosen.sum())} loss {losses.mean():.4f}")
print("calls", calls, "noise", torch.rand(1, generator=noise).item())
print(digest(model), torch.rand(1).item())
