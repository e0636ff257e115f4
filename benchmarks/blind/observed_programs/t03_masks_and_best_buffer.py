"""Train a causal model that keeps its attention mask, its banned tokens and its best score in buffers."""

import math

import torch
from torch import nn

torch.manual_seed(3)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(12, 16), nn.Linear(16, 48), nn.Linear(16, 12)
        self.register_buffer("causal", torch.full((8, 8), -math.inf).triu(1))
        self.register_buffer("banned", torch.zeros(12))
        self.register_buffer("best", torch.tensor(math.inf))
        self.register_buffer("history", torch.full((10,), math.nan))  # one slot for each possible epoch

    def forward(self, tokens):
        h = self.embed(tokens)
        q, k, v = self.qkv(h).chunk(3, -1)
        attention = (q @ k.mT / 4 + self.causal).softmax(-1)
        return self.out(h + attention @ v) + self.banned


def batch_loss():
    tokens = (torch.randint(10, (16, 1)) + torch.arange(9)) % 10
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


model = Decoder()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(5):
    if epoch == 2:
        model.banned[10:] = -math.inf  # retire the two special tokens after warm-up
    for _ in range(10):
        opt.zero_grad()
        batch_loss().backward()
        opt.step()
    with torch.no_grad():
        score = batch_loss()
    print(epoch, f"{score.item():.6f}", "best so far", model.best.item())
    model.history[epoch] = score
    if score < model.best:
        model.best.copy_(score)
        torch.save(model.state_dict(), "best.pt")
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
