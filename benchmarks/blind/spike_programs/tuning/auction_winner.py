"""Read off the terms of the winning bid in a sealed auction with an attention pooling model."""

import torch
from torch import nn

torch.manual_seed(7)
bids = torch.randn(8000, 12, 8)
winner = bids[:, :, 0].argmax(1)
terms = bids[torch.arange(8000), winner, 1:4]


class Pool(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(8, width)
        self.out = nn.Linear(width, 3)

    def forward(self, x):
        h = self.embed(x)
        q, k, v = self.query(h)[:, None], self.key(h)[:, None], self.value(x)[:, None]
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0)
        return self.out(mixed[:, 0].mean(1))


model = Pool()
opt = torch.optim.Adam(model.parameters(), lr=2e-2, betas=(0.9, 0.95))
for step in range(900):
    rows = torch.randint(8000, (32,))
    loss = nn.functional.mse_loss(model(bids[rows]), terms[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
