"""Predict monthly rent from listing attributes and a district embedding."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(11)
n = 16000
attrs = torch.randn(n, 10)
district = torch.randint(0, 30, (n,))
premium = torch.randn(30) * 0.3
rent = 2 + attrs @ (torch.randn(10) * 0.15) + premium[district] + 0.1 * torch.randn(n)
rent[[1207, 8841, 13002]] *= 12
loader = DataLoader(TensorDataset(attrs, district, rent), batch_size=32, shuffle=True)


class RentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.district = nn.Embedding(30, 6)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, x, d):
        return self.mlp(torch.cat([x, self.district(d)], 1)).squeeze(1)


model = RentModel()
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
for epoch in range(2):
    for x, d, y in loader:
        loss = nn.functional.mse_loss(model(x, d), y)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    print(epoch, loss.item())
