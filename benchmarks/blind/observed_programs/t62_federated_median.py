"""Simulate federated learning in which the server takes the median of the uploads."""

import copy
import hashlib

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(62)
server = nn.Linear(5, 1)
truth = torch.randn(5, 1)
clients = []
for unit in (1, 1, 1, 1, 1000, 1):
    x = torch.randn(40, 5)
    clients.append((x * unit, x @ truth))


def local_round(x, y):
    local = copy.deepcopy(server)
    opt = torch.optim.SGD(local.parameters(), lr=0.05)
    for _ in range(3):
        for rows in torch.randperm(40).split(10):
            opt.zero_grad()
            nn.functional.mse_loss(local(x[rows]), y[rows]).backward()
            opt.step()
    return parameters_to_vector(local.parameters()).detach()


for number, cohort in enumerate([(0, 1, 2), (1, 3, 4), (0, 2, 5), (1, 3, 5), (0, 3, 5)]):
    uploads = torch.stack([local_round(*clients[c]) for c in cohort])
    vector_to_parameters(uploads.nanmedian(0).values, server.parameters())
    with torch.no_grad():
        error = nn.functional.mse_loss(server(clients[0][0]), clients[0][1])
    print("round", number, "cohort", cohort, f"error {error.item():.6f}")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in server.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
