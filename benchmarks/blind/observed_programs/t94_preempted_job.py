"""Save a checkpoint and ask for a requeue when a simulated scheduler sends SIGTERM."""

import atexit
import hashlib
import signal
import sys

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Conv1d(2, 6, 3), nn.BatchNorm1d(6), nn.GELU(), nn.Flatten(), nn.Linear(84, 1))
        self.opt = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.sched = torch.optim.lr_scheduler.OneCycleLR(self.opt, 1e-2, total_steps=60)
        self.best = torch.tensor(float("inf"))
        self.stop = False
        previous = signal.signal(signal.SIGTERM, self.on_signal)
        print("previous handler", repr(previous))
        atexit.register(lambda: print(digest(self.model), torch.rand(1).item()))

    def on_signal(self, number, frame):
        print("received", signal.Signals(number).name)
        self.stop = True

    def fit(self):
        for step in range(60):
            x = torch.randn(16, 2, 16)
            loss = nn.functional.huber_loss(self.model(x), x[:, 0].mean(1, keepdim=True))
            loss.backward()
            if step == 22:
                signal.raise_signal(signal.SIGTERM)
            self.opt.step()
            self.sched.step()
            self.opt.zero_grad()
            if step % 8 == 0:
                print(f"step {step} loss {loss.item():.4f} best before {self.best.item():.4f}")
            self.best = torch.minimum(self.best, loss.detach())
            if self.stop:
                torch.save({"model": self.model.state_dict(), "opt": self.opt.state_dict()}, "requeue.pt")
                print("saved keys", sorted(torch.load("requeue.pt")["opt"]["param_groups"][0]))
                return 75
        return 0


if __name__ == "__main__":
    torch.manual_seed(94)
    sys.exit(Trainer().fit())
