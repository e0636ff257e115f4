"""Train a BIO tagger whose CRF holds minus infinity for forbidden transitions."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Embedding(12, 3)
        self.transitions = nn.Parameter(torch.zeros(3, 3))
        forbidden = torch.zeros(3, 3)
        forbidden[0, 2] = float("-inf")
        self.register_buffer("forbidden", forbidden)
        self.register_buffer("start", torch.tensor([0.0, 0.0, float("-inf")]))

    def forward(self, words, tags):
        scores, moves = self.emit(words), self.transitions + self.forbidden
        gold = scores.gather(2, tags[..., None]).sum((1, 2)) + moves[tags[:, :-1], tags[:, 1:]].sum(1)
        alpha = self.start + scores[:, 0]
        for t in range(1, words.shape[1]):
            alpha = torch.logsumexp(alpha[:, :, None] + moves, 1) + scores[:, t]
        return (alpha.logsumexp(1) - gold).mean()


torch.manual_seed(96)
words = torch.randint(12, (96, 7))
entity = words < 5
tags = entity.long()
tags[:, 1:] += entity[:, 1:] & entity[:, :-1]
model = Tagger()
opt = torch.optim.Adagrad(model.parameters(), lr=0.3)
for epoch in range(6):
    for rows in torch.randperm(96).split(24):
        opt.zero_grad()
        loss = model(words[rows], tags[rows])
        loss.backward()
        opt.step()
    print(f"epoch {epoch} nll {loss.item():.4f}")
print("transitions", (model.transitions + model.forbidden).tolist())
print(digest(model), torch.rand(1).item())
