"""Train with batch norm until a one-row batch raises an error, which a custom exception hook reports."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(47)
model = nn.Sequential(nn.Linear(5, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 2))
opt = torch.optim.Adam(model.parameters(), lr=0.01)


def report_failure(kind, error, traceback):
    print("job failed:", kind.__name__, error)
    torch.save(model.state_dict(), "crash.pt")
    state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
    print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())


sys.excepthook = report_failure
x = torch.randn(129, 5)
data = TensorDataset(x, (x[:, 0] > 0).long())
for batch_size in (12, 24, 64):
    for xb, yb in DataLoader(data, batch_size=batch_size, shuffle=True):
        loss = nn.functional.cross_entropy(model(xb), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"batch size {batch_size} loss {loss.item():.4f}")
