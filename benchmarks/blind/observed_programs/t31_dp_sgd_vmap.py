"""Run private SGD with per-sample gradients from vmap, where padded samples have a zero gradient norm."""

import hashlib
import warnings

import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

warnings.simplefilter("error")
torch.manual_seed(31)
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.2)


def sample_loss(params, x, y, keep):
    return keep * (functional_call(model, params, (x,)).squeeze() - y).square()


per_sample = vmap(grad_and_value(sample_loss), in_dims=(None, 0, 0, 0))
for step in range(25):
    x = torch.randn(32, 5)
    keep = (torch.rand(32) < 0.75).float()
    params = {name: p.detach() for name, p in model.named_parameters()}
    grads, losses = per_sample(params, x, x[:, 0] - x[:, 1], keep)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    factor = (1.0 / norms).clamp(max=1.0)
    for name, p in model.named_parameters():
        p.grad = (torch.einsum("b,b...->...", factor, grads[name]) + 0.3 * torch.randn_like(p)) / 24
    opt.step()
    if step % 6 == 0:
        print(f"step {step} loss {(losses.sum() / keep.sum()).item():.4f}")
print(
    "log10 of the smallest weight after pruning",
    nn.functional.hardshrink(model[0].weight, 0.1).abs().min().log10().item(),
)
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
