"""Train until a simulated preemption signal, save a checkpoint and exit with the requeue status."""

import atexit
import hashlib
import signal
import sys

import torch
from torch import nn

torch.manual_seed(29)
model = nn.GRU(3, 8, batch_first=True)
opt = torch.optim.RMSprop(model.parameters(), lr=0.01)
pending = []


def on_signal(number, frame):
    pending.append(signal.Signals(number).name)


@atexit.register
def summary():
    state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
    print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())


for number in (signal.SIGTERM, signal.SIGUSR1):
    print(number.name, "had the default handler:", signal.signal(number, on_signal) == signal.SIG_DFL)
for step in range(100):
    x = torch.randn(8, 10, 3)
    loss = (model(x)[0][:, -1, 0] - x[:, :, 0].mean(1)).square().mean()
    opt.zero_grad()
    loss.backward()
    if step in (9, 21):
        signal.raise_signal(signal.SIGUSR1 if step == 9 else signal.SIGTERM)
    opt.step()
    while pending:
        name = pending.pop()
        torch.save({"model": model.state_dict(), "opt": opt.state_dict(), "best": float("inf")}, "last.pt")
        print(f"{name} at step {step}, loss {loss.item():.5f}")
        if name == "SIGTERM":
            sys.exit(75)
