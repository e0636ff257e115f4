"""Fit a rainfall model with Adam on a grid that holds one unmasked NetCDF fill value."""

import hashlib
import json

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def load():
    fields = torch.randn(320, 5)
    rain = fields @ torch.tensor([0.5, -1.0, 0.3, 0.0, 0.8]) + 2
    fields[203, 2] = 9.96921e36
    return fields, rain


def main():
    torch.manual_seed(105)
    fields, rain = load()
    model = nn.Linear(5, 1)
    opt = torch.optim.Adam(model.parameters(), lr=0.05)
    history = []
    for _ in range(4):
        losses = []
        for x, y in zip(fields.split(16), rain.split(16), strict=True):
            loss = nn.functional.l1_loss(model(x).squeeze(1), y)
            assert loss.isfinite()
            opt.zero_grad()
            loss.backward()
            opt.step()
            losses.append(loss.detach())
        history.append(round(torch.stack(losses).median().item(), 4))
    with open("history.json", "w") as file:
        json.dump(history, file)
    print("median loss", history)
    print(digest(model), torch.rand(1).item())


if __name__ == "__main__":
    main()
