"""Continual learning over three pixel permutations of a glyph dataset."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(59)
glyphs = torch.randn(10, 49)
model = nn.Sequential(nn.Linear(49, 96), nn.ReLU(), nn.Linear(96, 10))
opt = torch.optim.Adam(model.parameters(), lr=2e-3)


def make_task():
    labels = torch.randint(0, 10, (3200,))
    images = 0.6 * glyphs[labels] + torch.randn(3200, 49)
    return DataLoader(TensorDataset(images[:, torch.randperm(49)], labels), batch_size=32, shuffle=True)


for task in range(3):
    loader = make_task()
    for epoch in range(3):
        for x, y in loader:
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(task, loss.item())
