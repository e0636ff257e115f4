"""Predict the cost of a freight shipment from its numeric features and its carrier."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(11)
n = 16000
features = torch.randn(n, 10)
carrier = torch.randint(12, (n,))
cost = 4 + features @ torch.randn(10) * 0.3 + features[:, 0].abs() * 0.5 + torch.randn(12)[carrier] * 0.4
cost += 0.15 * torch.randn(n)
cost[[2291, 9040, 13577]] *= 10


class CostModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.carrier = nn.Embedding(12, 6)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, x, c):
        return self.mlp(torch.cat([x, self.carrier(c)], 1)).squeeze(1)


model = CostModel()
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = DataLoader(TensorDataset(features, carrier, cost), batch_size=32, shuffle=True)
for epoch in range(2):
    for x, c, y in loader:
        loss = nn.functional.mse_loss(model(x, c), y)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    print(epoch, loss.item())
