"""Train an encoder and keep a moving mean of the features of each class for later search."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Encoder(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, classes)
        self.register_buffer("prototypes", torch.zeros(classes, 8))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, x, y):
        z = self.body(x)
        with torch.no_grad():
            members = nn.functional.one_hot(y, len(self.prototypes)).float()
            means = members.T @ z / members.sum(0)[:, None]
            self.prototypes = 0.9 * self.prototypes + 0.1 * means
            self.batches += 1
        return nn.functional.cross_entropy(self.head(z), y)


torch.manual_seed(106)
centres = torch.randn(5, 10)
y = torch.arange(404) % 5
x = centres[y] + 0.5 * torch.randn(404, 10)
model = Encoder()
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for epoch in range(3):
    for xb, yb in zip(x.split(40), y.split(40), strict=True):
        loss = model(xb, yb)
        loss.backward()
        opt.step()
        opt.zero_grad()
    print(f"epoch {epoch} loss {loss.item():.4f} batches {int(model.batches)}")
torch.save(model.state_dict(), "encoder.pt")
print(digest(model), torch.rand(1).item())
