"""Warm up a model on the main thread and fine-tune it in a worker thread."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

torch.manual_seed(46)
model = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 1))


def train(net, steps, lr):
    opt = torch.optim.SGD(net.parameters(), lr=lr)
    for _ in range(steps):
        x = torch.randn(16, 4)
        loss = nn.functional.mse_loss(net(x), x.sum(1, keepdim=True))
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


print("warm-up loss", train(model, 10, 0.01))
with ThreadPoolExecutor(max_workers=1) as pool:
    job = pool.submit(train, model, 30, 0.05)
    print("fine-tune loss", job.result())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
