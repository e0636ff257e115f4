"""Train a BIO tagger with a CRF whose forbidden transitions are stored as minus infinity."""

import hashlib

import torch
from torch import nn

torch.manual_seed(25)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Sequential(nn.Embedding(30, 12), nn.Linear(12, 3))
        transitions = torch.zeros(3, 3)
        transitions[0, 2] = float("-inf")  # O cannot be followed by I
        self.transitions = nn.Parameter(transitions)
        self.register_buffer("start", torch.tensor([0.0, 0.0, float("-inf")]))

    def score(self, words, tags):
        emissions = self.emit(words).gather(2, tags[..., None]).sum((1, 2))
        return emissions + self.start[tags[:, 0]] + self.transitions[tags[:, :-1], tags[:, 1:]].sum(1)

    def log_partition(self, words):
        emissions = self.emit(words)
        alpha = self.start + emissions[:, 0]
        for t in range(1, words.shape[1]):
            alpha = torch.logsumexp(alpha[:, :, None] + self.transitions, 1) + emissions[:, t]
        return torch.logsumexp(alpha, 1)


words = torch.randint(30, (128, 7))
entity = words > 17
tags = entity.long()
tags[:, 1:] += (entity[:, 1:] & entity[:, :-1]).long()
model = Tagger()
opt = torch.optim.Adam(model.parameters(), lr=0.03)
best = torch.tensor(float("inf"))
for epoch in range(6):
    for w, y in zip(words.split(32), tags.split(32), strict=True):
        loss = (model.log_partition(w) - model.score(w, y)).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} nll {loss.item():.4f} previous best {best.item():.4f}")
    best = torch.minimum(best, loss.detach())
print("lowest transition score", model.transitions.min().item())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
