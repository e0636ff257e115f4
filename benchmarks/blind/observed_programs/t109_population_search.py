"""Train a population of regressors in turn and replace the worst member with the best."""

import copy
import hashlib
import math

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def member(model, lr):
    return {"model": model, "lr": lr, "opt": torch.optim.SGD(model.parameters(), lr=lr), "score": math.inf}


def train(entry, steps):
    for _ in range(steps):
        x = torch.randn(32, 6) * 3
        loss = (entry["model"](x) - x[:, :2].sum(1, keepdim=True)).square().mean()
        entry["opt"].zero_grad()
        loss.backward()
        entry["opt"].step()
    entry["score"] = loss.item() if loss.isfinite() else math.inf


def main():
    torch.manual_seed(109)
    rates = (0.001, 0.9, 0.004)
    population = [member(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 1)), lr) for lr in rates]
    for generation in range(3):
        for entry in population:
            train(entry, 12)
        population.sort(key=lambda entry: entry["score"])
        best = population[0]
        print(f"generation {generation} best rate {best['lr']:.4f} loss {best['score']:.4f}")
        population[-1] = member(copy.deepcopy(best["model"]), best["lr"] * 1.2)
    print(digest(best["model"]), torch.rand(1).item())


if __name__ == "__main__":
    main()
