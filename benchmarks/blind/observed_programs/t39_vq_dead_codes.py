"""Train a vector quantizer with a codebook buffer that is refitted from usage counts after the last epoch."""

import hashlib

import torch
from torch import nn

torch.manual_seed(39)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 3), nn.Linear(3, 8)
        self.register_buffer("codes", torch.randn(48, 3) * 2)

    def forward(self, x):
        z = self.encode(x)
        q = self.codes[torch.cdist(z, self.codes).argmin(1)]
        return self.decode(z + (q - z).detach()), (z - q).square().mean()

    @torch.no_grad()
    def refit(self, x):
        z = self.encode(x)
        assignment = nn.functional.one_hot(torch.cdist(z, self.codes).argmin(1), len(self.codes)).float()
        self.codes = assignment.T @ z / assignment.sum(0)[:, None]


data = torch.randn(192, 8)
model = Autoencoder()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(4):
    for x in data.split(32):
        output, commitment = model(x)
        loss = nn.functional.mse_loss(output, x) + 0.25 * commitment
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
model.refit(data)
torch.save(model.state_dict(), "tokenizer.pt")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
