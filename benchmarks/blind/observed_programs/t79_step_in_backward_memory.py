"""Update a meta-initialized model inside backward and check that activations are freed."""

import gc
import hashlib
import warnings
import weakref

import torch
from torch import nn

torch.manual_seed(79)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 10))
model.to_empty(device="cpu")
for p in model.parameters():
    nn.init.normal_(p, std=0.2)
optimizers = {p: torch.optim.RMSprop([p], lr=0.005) for p in model.parameters()}
packed = []


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


def pack(t):
    packed.append(t.numel())
    return t.detach().bfloat16()


def train_step():
    x = torch.randn(32, 10)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t.float()):
        out = model(x)
        loss = nn.functional.mse_loss(out, x.flip(1))
    loss.backward()
    return loss.item(), weakref.ref(out), weakref.ref(x)


for p in model.parameters():
    p.register_post_accumulate_grad_hook(update)
warnings.simplefilter("error")
for step in range(12):
    value, output, batch = train_step()
    gc.collect()
    print(step, f"{value:.5f}", "freed", output() is None, batch() is None)
print("saved", len(packed), sum(packed), "versions", [p._version for p in model.parameters()])
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
