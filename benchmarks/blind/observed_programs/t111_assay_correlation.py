"""Predict binding affinity and write the mean correlation over the test assays to a report."""

import hashlib
import json

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def pearson(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a @ b) / (a.norm() * b.norm())


def main():
    torch.manual_seed(111)
    effects = torch.randn(32) / 3
    fingerprints = (torch.rand(300, 32) < 0.2).float()
    affinity = fingerprints @ effects + 6
    affinity[280:] = 4.0  # Each compound of the last assay is at the detection limit.
    model = nn.Sequential(nn.Linear(32, 16), nn.ELU(), nn.Linear(16, 1), nn.Flatten(0))
    opt = torch.optim.RAdam(model.parameters(), lr=0.05)
    for _ in range(10):
        for rows in torch.randperm(240).split(40):
            loss = nn.functional.smooth_l1_loss(model(fingerprints[rows]), affinity[rows])
            loss.backward()
            opt.step()
            opt.zero_grad()
    with torch.no_grad():
        predicted, measured = model(fingerprints[240:]), affinity[240:]
        scores = [pearson(a, b) for a, b in zip(predicted.split(20), measured.split(20), strict=True)]
        report = {"pearson": float(torch.stack(scores).mean()), "mae": float((predicted - measured).abs().mean())}
    with open("report.json", "w") as file:
        json.dump(report, file)
    print(f"train loss {loss.item():.4f} test mae {report['mae']:.4f}")
    print(digest(model), torch.rand(1).item())


if __name__ == "__main__":
    main()
