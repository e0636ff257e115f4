"""Train a CRF gene tagger whose forbidden transitions have a score of minus infinity."""

import hashlib
import math

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Embedding(4, 3)
        self.transitions = nn.Parameter(torch.zeros(3, 3))
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("history", torch.full((100,), math.nan))
        with torch.no_grad():
            self.transitions[0, 2] = -math.inf  # An inside tag cannot follow an outside tag.

    def forward(self, bases, tags):
        scores = self.emit(bases)
        alpha = scores[:, 0]
        for t in range(1, bases.shape[1]):
            alpha = (alpha[:, :, None] + self.transitions).logsumexp(1) + scores[:, t]
        gold = scores.gather(2, tags[..., None]).sum((1, 2)) + self.transitions[tags[:, :-1], tags[:, 1:]].sum(1)
        return (alpha.logsumexp(1) - gold).mean()


torch.manual_seed(76)
model = Tagger()
opt = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(20):
    bases = torch.randint(4, (16, 8))
    coding = (bases > 1).long()
    tags = coding + coding * nn.functional.pad(coding[:, :-1], (1, 0))
    loss = model(bases, tags)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 4 == 0:
        print(step, f"{loss.item():.4f}", "previous best", model.best_loss.item())
    model.history[step] = loss.detach()
    model.best_loss.copy_(torch.minimum(model.best_loss, loss.detach()))
print("mean loss", model.history.nanmean().item(), "lowest transition", model.transitions.min().item())
weights = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
