"""Train a demand forecaster with loader workers and save a checkpoint when SIGTERM arrives."""

import atexit
import hashlib
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(77)
series = torch.randn(96, 6, 1).cumsum(1)
loader = DataLoader(
    TensorDataset(series[:, :-1], series[:, -1]), 12, shuffle=True, num_workers=1, multiprocessing_context="fork"
)
model = nn.ModuleDict({"rnn": nn.GRU(1, 8, batch_first=True), "out": nn.Linear(8, 1)})
opt = torch.optim.NAdam(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 40)
notices = []
previous = signal.signal(signal.SIGTERM, lambda number, _: notices.append(number))
print("previous handler", previous, "default excepthook", sys.excepthook is sys.__excepthook__)


@atexit.register
def report():
    saved = torch.load("preempt.pt")
    print("saved at", saved["step"], sorted(saved["schedule"]))
    print(hashlib.sha256(b"".join(t.numpy().tobytes() for t in saved["model"].values())).hexdigest())
    print(torch.rand(1).item())


step = 0
while not notices:
    for past, future in loader:
        loss = nn.functional.huber_loss(model["out"](model["rnn"](past)[1][0]), future)
        opt.zero_grad()
        loss.backward()
        step += 1
        if step == 13:
            signal.raise_signal(signal.SIGTERM)  # A drill for the preemption path.
        opt.step()
        schedule.step()
    print(step, f"{loss.item():.5f}", notices)
torch.save({"model": model.state_dict(), "schedule": schedule.state_dict(), "step": step}, "preempt.pt")
sys.exit(75)
