"""Train a depth network with checkpointed blocks and skip a batch that has no valid pixel."""

import collections
import hashlib
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class DepthNet(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 1, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Dropout2d(0.2)) for _ in range(3))
        self.used = collections.Counter()
        self.log = log

    def forward(self, x):
        h = self.stem(x)
        for index, block in enumerate(self.blocks):
            if random.random() > 0.3:
                self.used[index] += 1
                self.log.write(f"{index}\n")
                h = h + checkpoint(block, h.relu(), use_reentrant=False)
        return self.head(h)


def main(log):
    random.seed(95)
    torch.manual_seed(95)
    model = DepthNet(log)
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(24):
        image = torch.rand(4, 3, 8, 8)
        depth = image.mean(1, keepdim=True)
        valid = (torch.rand_like(depth) < (0.0 if step in (7, 15) else 0.3)).float()
        loss = ((model(image) - depth).abs() * valid).sum() / valid.sum()
        if not loss.isfinite():
            print("no valid pixel at step", step)
            continue
        opt.zero_grad()
        loss.backward()
        opt.step()
    print("loss", loss.item(), "blocks", sorted(model.used.items()), "log size", model.log.tell())
    print(digest(model), random.random(), torch.rand(1).item())


with open("blocks.log", "w") as file:
    main(file)
