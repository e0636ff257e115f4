"""Learn listener and track embeddings for playlist retrieval."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(4)
taste = torch.randn(6400, 8)
listeners = taste @ torch.randn(8, 24) / 3 + 0.3 * torch.randn(6400, 24)
tracks = taste @ torch.randn(8, 20) / 3 + 0.3 * torch.randn(6400, 20)


def tower(width):
    return nn.Sequential(nn.Linear(width, 48), nn.ReLU(), nn.Linear(48, 16))


towers = nn.ModuleDict({"listener": tower(24), "track": tower(20)})
opt = torch.optim.AdamW(towers.parameters(), lr=5e-4)
loader = DataLoader(TensorDataset(listeners, tracks), batch_size=64, shuffle=True)
for epoch in range(5):
    opt.zero_grad()
    for listener, track in loader:
        query = nn.functional.normalize(towers["listener"](listener), dim=1)
        key = nn.functional.normalize(towers["track"](track), dim=1)
        loss = nn.functional.cross_entropy(query @ key.T / 0.1, torch.arange(len(query)))
        loss.backward()
        opt.step()
    print(epoch, loss.item())
