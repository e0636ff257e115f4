"""Fit a coupling flow that checkpoints on SIGUSR1 and exits with status 143 on preemption."""

import atexit
import hashlib
import signal
import sys

import torch
from torch import nn

torch.manual_seed(51)
coupling = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 2))
opt = torch.optim.RAdam(coupling.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.03, total_steps=60)
progress = {"step": 0, "best": torch.tensor(float("inf"))}


def save(signum, frame):
    torch.save({"model": coupling, "opt": opt.state_dict(), "schedule": schedule.state_dict()}, "flow.pt")
    print("saved on", signal.Signals(signum).name, "at step", progress["step"])


def preempt(signum, frame):
    save(signum, frame)
    sys.exit(128 + signum)


@atexit.register
def summary():
    restored = torch.load("flow.pt", weights_only=False)["model"]
    print("restored fields", sorted(vars(restored)), "hooks", len(restored._forward_hooks))
    digest = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in restored.parameters()))
    print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())


print("previous handlers", signal.signal(signal.SIGUSR1, save), signal.signal(signal.SIGTERM, preempt))
notices = {12: signal.SIGUSR1, 33: signal.SIGTERM}
for step in range(60):
    progress["step"] = step
    a = torch.randn(64, 1)
    b = a.square() + 0.3 * torch.randn(64, 1)
    shift, log_scale = coupling(a).chunk(2, 1)
    loss = (0.5 * ((b - shift) * torch.exp(-log_scale)).square() + log_scale).mean()
    opt.zero_grad()
    loss.backward()
    if step in notices:
        signal.raise_signal(notices[step])
    opt.step()
    schedule.step()
    progress["best"] = torch.minimum(progress["best"], loss.detach())
    if step % 8 == 0:
        print(step, f"nll {loss.item():.5f}")
