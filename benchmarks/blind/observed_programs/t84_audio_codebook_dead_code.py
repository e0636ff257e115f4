"""Train an audio quantizer and refit its codebook with k-means at the end of each epoch."""

import hashlib

import torch
from torch import nn


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(16, 3), nn.Linear(3, 16)
        self.register_buffer("codes", torch.randn(12, 3) * 2)

    def nearest(self, z):
        distance = (z[:, None] - self.codes).square().sum(-1)
        return distance.nan_to_num(nan=1e9).argmin(1)

    def forward(self, frames):
        z = self.encode(frames)
        quantized = self.codes[self.nearest(z)]
        rebuilt = self.decode(z + (quantized - z).detach())
        return (rebuilt - frames).square().mean() + 0.25 * (z - quantized).square().mean()

    @torch.no_grad()
    def refit(self, frames):
        z = self.encode(frames)
        members = nn.functional.one_hot(self.nearest(z), len(self.codes)).float()
        self.codes = members.T @ z / members.sum(0)[:, None]
        return int(members.any(0).sum())


torch.manual_seed(84)
model = Codec()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
frames = torch.sin(torch.rand(128, 1) * torch.arange(16))
for epoch in range(6):
    for batch in frames.split(32):
        loss = model(batch)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, f"{loss.item():.5f}", "codes in use", model.refit(frames))
weights = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
