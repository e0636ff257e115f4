"""Train the server model briefly, then average updates from clients that run on a worker thread."""

import copy
import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def fit(net, x, y):
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(5):
        opt.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        opt.step()
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def local_data(shift):
    x = torch.randn(32, 4) + shift
    return x, x[:, :1] - x[:, 1:2]


torch.manual_seed(89)
server = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
public = local_data(0.0)
clients = [local_data(shift) for shift in (-0.5, 0.2, 0.6)]
fit(server, *public)
with ThreadPoolExecutor(max_workers=1) as pool:
    for number in range(4):
        futures = [pool.submit(fit, copy.deepcopy(server), *data) for data in clients]
        merged = torch.stack([future.result() for future in futures]).mean(0)
        nn.utils.vector_to_parameters(merged, server.parameters())
        with torch.no_grad():
            print(number, f"{nn.functional.mse_loss(server(public[0]), public[1]):.5f}")
weights = b"".join(t.detach().numpy().tobytes() for t in server.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
