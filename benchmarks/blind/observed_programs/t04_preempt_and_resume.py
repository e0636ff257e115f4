"""Save a checkpoint on SIGTERM, resume from it with a new model, and report from an exit handler."""

import atexit
import signal
import sys

import torch
from torch import nn

torch.manual_seed(4)
x, received, losses = torch.randn(128, 5), [], []
y = x.sin().sum(1, keepdim=True)
print("default handler", signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
previous = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
atexit.register(lambda: print("at exit", len(losses), received, torch.rand(1).item()))


def train(resume):
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))
    opt, start = torch.optim.Adam(model.parameters(), lr=1e-2), 0
    if resume:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        torch.set_rng_state(saved["rng"])
        start = saved["step"]
    for step in range(start, 40):
        opt.zero_grad()
        loss = nn.functional.smooth_l1_loss(model(x), y)
        loss.backward()
        if step == 17:
            signal.raise_signal(signal.SIGTERM)  # rehearse the scheduler's notice
        opt.step()
        losses.append(loss.item())
        if received and not resume:
            state = {"model": model.state_dict(), "opt": opt.state_dict(), "rng": torch.get_rng_state()}
            torch.save({**state, "step": step + 1}, "last.pt")
            print("preempted after", step)
            return None
    return model


final = train(resume=False) or train(resume=True)
signal.signal(signal.SIGTERM, previous)
torch.save(final, "whole_model.pt")
print("losses", losses[::8], "reloaded", len(torch.load("whole_model.pt", weights_only=False)))
print("weights", sum(p.double().sum().item() for p in final.parameters()))
sys.exit(0)
