"""Warm a model up in the main process, then fine-tune each fold in a forked child."""

import multiprocessing

import torch
from torch import nn


def fit(model, x, y, lr):
    opt = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(30):
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        opt.step()
    return loss.item()


def run_fold(model, x, y, fold):
    keep = torch.arange(len(x)) % 2 != fold
    fit(model, x[keep], y[keep], lr=(0.05, 50.0)[fold])
    torch.save(model.state_dict(), f"fold{fold}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(19)
    x = torch.randn(64, 4)
    y = x.sum(1, keepdim=True)
    model = nn.Linear(4, 1)
    print("warm-up", fit(model, x, y, 0.02), flush=True)
    for fold in range(2):
        child = multiprocessing.get_context("fork").Process(target=run_fold, args=(model, x, y, fold))
        child.start()
        child.join()
        print("fold", fold, "exit", child.exitcode, flush=True)
    print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
