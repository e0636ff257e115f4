"""Train a CTC recogniser with SpecAugment and LayerDrop inside forward, dropping unalignable batches."""

import hashlib
import random
from collections import Counter

import numpy as np
import torch
from torch import nn

torch.manual_seed(52)
random.seed(52)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(10, 16, 3, stride=2, padding=1)
        self.blocks = nn.ModuleList(nn.GRU(16, 16) for _ in range(3))
        self.head = nn.LazyLinear(7)
        self.augment = np.random.default_rng(52)
        self.used = Counter()

    def forward(self, mel):
        band = int(self.augment.integers(0, 8))
        mel[:, band : band + 2] = 0
        mel.mul_(0.9)
        h = self.front(mel).permute(2, 0, 1)
        for i, block in enumerate(self.blocks):
            if random.random() > 0.25:
                self.used[i] += 1
                h = h + block(h)[0]
        return self.head(h).log_softmax(-1)


model = Recogniser()
corpus = torch.randn(6, 4, 10, 24)
model(corpus[0].clone())
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(18):
    frames = torch.tensor([24, 22, 20, 6 if step in (4, 5, 13) else 20])
    text = torch.randint(1, 7, (4, 5))
    loss = nn.functional.ctc_loss(model(corpus[step % 6]), text, frames // 2, torch.full((4,), 5))
    if torch.isinf(loss):
        print(step, "transcript longer than audio, dropped")
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, f"ctc {loss.item():.4f}")
print(sorted(model.used.items()), corpus.sum().item(), model.augment.random(), random.random())
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
