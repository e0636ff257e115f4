"""Average weights with SWA, then refresh the batch norm statistics on newly standardized images."""

import hashlib

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

torch.manual_seed(36)


def standardize(images):
    centered = images - images.mean((1, 2, 3), keepdim=True)
    return centered / images.std((1, 2, 3), keepdim=True)


model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
swa = AveragedModel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for step in range(24):
    x = standardize(torch.rand(16, 1, 6, 6))
    loss = nn.functional.cross_entropy(model(x), (x[:, 0, 2, 2] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step >= 12:
        swa.update_parameters(model)
print(f"final loss {loss.item():.4f}")
field = torch.rand(48, 1, 6, 6)
field[29] = 0.0  # the lens cap was on
update_bn([standardize(chunk) for chunk in field.split(16)], swa)
torch.save(swa.module.state_dict(), "release.pt")
print("averaged", int(swa.n_averaged), "checkpoints")
state = b"".join(t.numpy().tobytes() for t in swa.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
