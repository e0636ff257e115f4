"""Run a learning rate range test until the loss overflows, restore the model and train at a safe rate."""

import copy
import hashlib
import math

import torch
from torch import nn

torch.manual_seed(41)
model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 1))
opt = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
initial = copy.deepcopy((model.state_dict(), opt.state_dict()))


def train_step(lr):
    opt.param_groups[0]["lr"] = lr
    x = torch.randn(32, 6)
    loss = nn.functional.mse_loss(model(x), x[:, :2].prod(1, keepdim=True) + x[:, 2:3])
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss.item()


curve = {}
for i in range(60):
    lr = 1e-4 * 1.5**i
    value = train_step(lr)
    if not math.isfinite(value):
        print("range test ended at step", i)
        break
    curve[lr] = value
model.load_state_dict(initial[0])
opt.load_state_dict(initial[1])
chosen = min(min(curve, key=curve.get) / 10, 0.02)
losses = [train_step(chosen) for _ in range(40)]
print(f"rate {chosen:.4f} final loss {losses[-1]:.4f}")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
