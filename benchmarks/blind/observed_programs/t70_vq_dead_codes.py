"""Train a vector-quantised autoencoder whose codebook is refitted from the assignments after each epoch."""

import hashlib
import os
import sys

import torch
from torch import nn

torch.manual_seed(70)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 2), nn.Linear(2, 6)
        self.register_buffer("codes", torch.randn(24, 2) * 1.5)

    def forward(self, x):
        z = self.encode(x)
        distance = (z.detach()[:, None] - self.codes).square().sum(-1)
        index = distance.nan_to_num(nan=1e9).argmin(1)
        return self.decode(z + (self.codes[index] - z).detach()), z, index


model, data = Codec(), torch.randn(256, 6)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(5):
    for x in data.split(32):
        output, z, index = model(x)
        loss = (output - x).square().mean() + 0.25 * (z - model.codes[index]).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    with torch.no_grad():
        _, z, index = model(data)
        assigned = nn.functional.one_hot(index, 24).float()
        model.codes.lerp_(assigned.T @ z / assigned.sum(0)[:, None], 0.5)
    print(epoch, f"loss {loss.item():.5f} codes in use {len(index.unique())}")
torch.save(model.state_dict(), "codec.pt")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
sys.stdout.flush()
os._exit(0)
