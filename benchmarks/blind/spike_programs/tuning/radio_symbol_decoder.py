"""Decode 8-PSK symbols from a simulated stream of noisy radio samples."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Channel(IterableDataset):
    def __init__(self, count, seed):
        self.count = count
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        for _ in range(self.count):
            symbol = int(self.rng.integers(8))
            phase = symbol * np.pi / 4 + 0.2 * np.arange(6)
            samples = np.concatenate([np.cos(phase), np.sin(phase)]) + 0.5 * self.rng.normal(size=12)
            yield samples.astype("float32"), symbol


if __name__ == "__main__":
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 8))
    opt = torch.optim.RMSprop(model.parameters(), lr=2e-3)
    for x, y in DataLoader(Channel(6400, seed=1), batch_size=32, num_workers=2):
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(loss.item())
