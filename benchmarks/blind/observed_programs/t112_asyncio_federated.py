"""Warm up a server model, then train federated clients through asyncio.to_thread."""

import asyncio
import copy
import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def fit(model, shift, steps):
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        x = torch.randn(16, 4) + shift
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        opt.zero_grad()
        loss.backward()
        opt.step()
    return model.state_dict(), loss.item()


async def main():
    torch.manual_seed(112)
    server = nn.Linear(4, 1)
    print("warm-up loss", fit(server, 0.0, 10)[1])
    for round_number in range(3):
        results = [await asyncio.to_thread(fit, copy.deepcopy(server), shift, 5) for shift in (-0.5, 0.0, 0.5)]
        merged = {key: torch.stack([state[key] for state, _ in results]).mean(0) for key in server.state_dict()}
        server.load_state_dict(merged)
        print(round_number, [round(loss, 5) for _, loss in results])
    print(digest(server), torch.rand(1).item())


asyncio.run(main())
