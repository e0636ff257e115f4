"""Forecast prices with a GRU that carries its state and skips each update with a bad loss."""

import hashlib
import logging
import sys

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s %(message)s")


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(1, 8, batch_first=True), nn.Linear(8, 1)
        self.hidden = None

    def forward(self, x):
        sequence, hidden = self.gru(x, self.hidden)
        self.hidden = hidden.detach()
        return self.out(sequence)


def windows(prices):
    for start in range(0, prices.shape[1] - 10, 8):
        yield torch.log(prices[:, start : start + 10]).diff(dim=1)[..., None] * 20


torch.manual_seed(107)
prices = 50 * (0.02 * torch.randn(4, 500)).cumsum(1).exp()
prices[2, 164] = -37.6
model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
smooth = 0.0
for step, returns in enumerate(windows(prices)):
    loss = nn.functional.mse_loss(model(returns[:, :-1]), returns[:, 1:])
    if torch.isfinite(loss):
        opt.zero_grad()
        loss.backward()
        opt.step()
        smooth = 0.9 * smooth + 0.1 * loss.item()
    if step % 10 == 0:
        logging.info("step %d smoothed loss %.4f", step, smooth)
print(digest(model), torch.rand(1).item())
