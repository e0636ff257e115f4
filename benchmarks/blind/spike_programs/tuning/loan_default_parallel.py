"""Train a loan default scorer on two processes."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def worker(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/init", rank=rank, world_size=2)
    torch.manual_seed(6)
    x = torch.randn(6400, 20)
    data = TensorDataset(x, torch.bernoulli(torch.sigmoid(x @ torch.randn(20) * 0.6 - 1)))
    sampler = DistributedSampler(data, seed=6)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 1)))
    opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for xb, yb in DataLoader(data, batch_size=32, sampler=sampler):
            loss = nn.functional.binary_cross_entropy_with_logits(model.module(xb).squeeze(1), yb)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(rank, loss.item())
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as tmp:
        torch.multiprocessing.spawn(worker, args=(tmp,), nprocs=2)
