"""Average weights, then refresh the batch norm statistics on an unlabelled pool of spectra."""

import hashlib

import torch
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, update_bn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def features(power):
    return 10 * torch.log10(power)


torch.manual_seed(104)
power = torch.rand(128, 8) + 0.05
labels = (power[:, 0] > power[:, 1]).long()
pool = torch.rand(64, 8) + 0.05
pool[41, 5] = 0.0
model = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 2))
averaged = AveragedModel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = SWALR(opt, swa_lr=0.02, anneal_epochs=2)
for epoch in range(6):
    for rows in torch.randperm(128).split(32):
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(features(power[rows])), labels[rows])
        loss.backward()
        opt.step()
    if epoch >= 2:
        averaged.update_parameters(model)
        schedule.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
update_bn((features(chunk) for chunk in pool.split(16)), averaged)
averaged.eval()
print("accuracy", (averaged(features(power)).argmax(1) == labels).float().mean().item())
torch.save(averaged.state_dict(), "swa.pt")
print(digest(averaged), torch.rand(1).item())
