"""Train a rare-class detector whose precision is undefined until it first predicts a positive."""

import csv

import torch
from torch import nn

torch.manual_seed(10)
x = torch.randn(600, 4)
y = (x[:, 0] + x[:, 1] > 1.4).float()
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
nn.init.constant_(model[2].bias, -3.0)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)


@torch.inference_mode()
def evaluate():
    predicted = model(x[400:]) > 0
    hits = (predicted * y[400:]).sum()
    precision = hits / predicted.sum()
    return precision.item(), (hits / y[400:].sum()).item()


with open("metrics.csv", "w", newline="") as file:
    table = csv.writer(file)
    for epoch in range(12):
        for rows in torch.randperm(400).split(80):
            opt.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(x[rows]), y[rows])
            loss.backward()
            opt.step()
        precision, recall = evaluate()
        table.writerow([epoch, precision, recall])
        print(f"{epoch} loss {loss.item():.6f} precision {precision:.4f} recall {recall:.4f}")
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
