"""Track the running parity of bit strings, on longer strings stage by stage."""

import torch
from torch import nn


class Parity(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2, 8)
        self.lstm = nn.LSTM(8, 24, batch_first=True)
        self.head = nn.Linear(24, 2)

    def forward(self, bits):
        return self.head(self.lstm(self.embed(bits))[0])


torch.manual_seed(28)
model = Parity()
opt = torch.optim.Adam(model.parameters(), lr=5e-3)
for length in (2, 4, 10, 24):
    for step in range(200):
        bits = torch.randint(2, (16, length))
        loss = nn.functional.cross_entropy(model(bits).transpose(1, 2), bits.cumsum(1) % 2)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    print(length, loss.item())
