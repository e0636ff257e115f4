"""Train a crop classifier, then recalibrate the batch norm of its SWA copy on new tiles."""

import hashlib

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn


def with_ndvi(tiles):
    red, infrared = tiles[:, :1], tiles[:, 1:]
    ndvi = (infrared - red) / (infrared + red)
    return torch.cat([tiles, ndvi], 1)


torch.manual_seed(82)
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
average = AveragedModel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
tiles = torch.rand(64, 2, 6, 6) + 0.05
labels = (tiles[:, 1].mean((1, 2)) > tiles[:, 0].mean((1, 2))).long()
for epoch in range(6):
    for rows in torch.randperm(64).split(16):
        loss = nn.functional.cross_entropy(model(with_ndvi(tiles[rows])), labels[rows])
        opt.zero_grad()
        loss.backward()
        opt.step()
    if epoch >= 2:
        average.update_parameters(model)
    print(epoch, f"{loss.item():.5f}")
new_season = torch.rand(48, 2, 6, 6) + 0.05
new_season[40, :, :, 0] = 0  # The edge of the swath has no data.
update_bn((with_ndvi(batch) for batch in new_season.split(16)), average)
torch.save(average.module.state_dict(), "crop_swa.pt")
print("saved the mean of", int(average.n_averaged), "models")
weights = b"".join(t.detach().numpy().tobytes() for t in average.state_dict().values())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
