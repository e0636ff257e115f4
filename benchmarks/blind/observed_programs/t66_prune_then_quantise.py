"""Train, prune whole channels, fine-tune, and round the weights to an int8 grid for export."""

import hashlib

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(66)
model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 2))


def fit(name, steps):
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        x = torch.randn(32, 2, 12)
        loss = nn.functional.cross_entropy(model(x), x.mean(2).argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(name, f"{loss.item():.5f}")


fit("dense", 30)
prune.ln_structured(model[0], "weight", amount=0.25, n=2, dim=0)
fit("pruned", 15)
prune.remove(model[0], "weight")
for layer in (model[0], model[3]):
    rows = layer.weight.data.flatten(1)
    scale = rows.abs().amax(1, keepdim=True) / 127
    levels = torch.round(rows / scale).clamp(-127, 127)
    layer.weight.data = (levels * scale).view_as(layer.weight)
save_file(model.state_dict(), "int8_grid.safetensors")
print("exported", sum(p.numel() for p in model.parameters()), "values")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
