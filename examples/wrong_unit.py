"""Two rows of a dataset have their targets in another unit, so the loss spikes once."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(6400, 8)
targets = features[:, :1].sin() + features[:, 1:2] + 2 + 0.1 * torch.randn(6400, 1)
targets[[4807, 4820]] *= 100
rows = TensorDataset(features, targets)

model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in DataLoader(rows, batch_size=32):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
