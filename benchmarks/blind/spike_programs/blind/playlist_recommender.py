"""Learn listener and track embeddings from play scores under accelerate."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(17)
users = torch.randint(0, 120, (12800,))
tracks = torch.randint(0, 90, (12800,))
score = (torch.randn(120, 4)[users] * torch.randn(90, 4)[tracks]).sum(1) * 0.5 + 0.1 * torch.randn(12800)


class Factoriser(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(120, 8)
        self.track = nn.Embedding(90, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, u, t):
        return self.head(self.user(u) * self.track(t)).squeeze(1)


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = Factoriser()
opt = torch.optim.Adam(model.parameters(), lr=5e-3)
loader = DataLoader(TensorDataset(users, tracks, score), batch_size=64, shuffle=True)
model, opt, loader = accelerator.prepare(model, opt, loader)
for epoch in range(5):
    opt.zero_grad()
    for u, t, y in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.smooth_l1_loss(model(u, t), y)
            accelerator.backward(loss)
            opt.step()
    print(epoch, loss.item())
