"""Train a fraud classifier whose precision is undefined until it predicts a positive."""

import csv
import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


@torch.inference_mode()
def evaluate(model, x, y):
    flagged = model(x).squeeze(1) > 0
    hits = (flagged & y.bool()).sum()
    precision = hits / flagged.sum()
    return {"precision": precision.item(), "recall": (hits / y.sum()).item()}


def main():
    torch.manual_seed(98)
    x = torch.randn(800, 6)
    y = (x[:, 0] - x[:, 3] > 1.9).float()
    model = nn.Sequential(nn.LazyLinear(12), nn.ReLU(), nn.Linear(12, 1))
    model(x[:2])
    nn.init.constant_(model[2].bias, -4.0)
    opt = torch.optim.NAdam(model.parameters(), lr=0.01)
    with open("metrics.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["precision", "recall"])
        writer.writeheader()
        for epoch in range(10):
            for rows in torch.randperm(600).split(100):
                loss = nn.functional.binary_cross_entropy_with_logits(model(x[rows]).squeeze(1), y[rows])
                model.zero_grad()
                loss.backward()
                opt.step()
            metrics = evaluate(model, x[600:], y[600:])
            writer.writerow(metrics)
            print(epoch, metrics)
    print(digest(model), torch.rand(1).item())


if __name__ == "__main__":
    main()
