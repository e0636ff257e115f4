"""Roll back after a bad batch to a snapshot that shares its optimizer tensors, then stop and export."""

import copy
import hashlib

import torch
from torch import nn

torch.manual_seed(40)
model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
held_out = torch.randn(64, 5)
snapshot = None

for step in range(40):
    x = torch.randn(16, 5)
    ratio = torch.tanh(x[:, :1] * 0.5)
    if step == 27:
        ratio[2] = 1.0
    target = torch.atanh(ratio)
    loss = nn.functional.mse_loss(model(x), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if not loss.isfinite():
        model.load_state_dict(snapshot["model"])
        opt.load_state_dict(snapshot["opt"])
        print("restored step", snapshot["step"], "and stopped early")
        break
    if step % 5 == 0:
        snapshot = {"step": step, "model": copy.deepcopy(model.state_dict()), "opt": opt.state_dict()}
with torch.no_grad():
    print("held-out loss", nn.functional.mse_loss(model(held_out), held_out[:, :1] * 0.5).item())
torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "resume.pt")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
