"""Model heavy-tailed insurance claim sizes, two policies at a time."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(43)
policies = torch.randn(701, 9)
noise = torch.distributions.StudentT(4.0).sample((701,))
log_claim = policies @ (0.4 * torch.randn(9)) + 0.3 * noise
loader = DataLoader(TensorDataset(policies, log_claim), batch_size=2, shuffle=True)
model = nn.Sequential(nn.Linear(9, 32), nn.LayerNorm(32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))
opt = torch.optim.AdamW(model.parameters(), lr=2e-3)

for epoch in range(4):
    total = 0.0
    for x, y in loader:
        loss = nn.functional.huber_loss(model(x).squeeze(1), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        total += loss.item()
    print(epoch, total / len(loader))
with torch.no_grad():
    draws = torch.stack([model(policies[:16]) for _ in range(30)])
print("predictive spread", draws.std(0).mean().item())
