"""Train a demand forecaster and report its percentage error on a test set that includes a day with no sales."""

import json

import torch
from torch import nn

torch.manual_seed(22)
x = torch.randn(300, 5)
sales = x[:, :2].sum(1).abs() + 1
sales[280] = 0.0  # the shop was closed
model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
opt = torch.optim.NAdam(model.parameters(), lr=1e-2)


@torch.no_grad()
def percentage_error(rows):
    relative = (model(x[rows]) - sales[rows]).abs() / sales[rows]
    return 100 * relative.mean().item()


for epoch in range(6):
    for rows in torch.randperm(200).split(40):
        opt.zero_grad()
        loss = nn.functional.huber_loss(model(x[rows]), sales[rows])
        loss.backward()
        opt.step()
    print(epoch, f"loss {loss.item():.6f} validation error {percentage_error(slice(200, 250)):.3f}")

result = {"test_error": percentage_error(slice(250, 300))}
with open("result.json", "w") as file:
    json.dump(result, file)
print(result, sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
