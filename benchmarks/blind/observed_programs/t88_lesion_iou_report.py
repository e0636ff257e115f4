"""Train a lesion segmenter and write its metrics through one logging helper."""

import hashlib
import json

import torch
from torch import nn

torch.manual_seed(88)
model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.05)
history = []


def scans(count):
    mask = torch.randint(3, (count, 8, 8))
    return mask[:, None] - 1 + 0.2 * torch.randn(count, 1, 8, 8), mask


def log(**metrics):
    history.append({name: value.item() for name, value in metrics.items()})


for _epoch in range(5):
    for _ in range(6):
        image, mask = scans(8)
        loss = nn.functional.cross_entropy(model(image), mask)
        opt.zero_grad()
        loss.backward()
        opt.step()
    with torch.no_grad():
        image, mask = scans(16)
        confusion = torch.bincount((4 * mask + model(image).argmax(1)).flatten(), minlength=16).view(4, 4)
        iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
        log(mean_iou=iou.mean(), accuracy=confusion.trace() / confusion.sum(), loss=loss)
    print(f"accuracy {history[-1]['accuracy']:.4f}")
with open("metrics.json", "w") as file:
    json.dump(history, file)
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
