"""Train a click model on two processes with gradient accumulation."""

import contextlib
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def worker(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/init", rank=rank, world_size=2)
    torch.manual_seed(25)
    x = torch.randn(6400, 16)
    data = TensorDataset(x, torch.bernoulli(torch.sigmoid(x @ torch.randn(16) * 0.4 - 3)))
    sampler = DistributedSampler(data, seed=25)
    torch.manual_seed(100 + rank)
    net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), lr=4e-3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for i, (xb, yb) in enumerate(DataLoader(data, batch_size=16, sampler=sampler)):
            with contextlib.nullcontext() if i % 2 else model.no_sync():
                loss = nn.functional.binary_cross_entropy_with_logits(model(xb).squeeze(1), yb) / 2
                loss.backward()
            if i % 2:
                opt.step()
                opt.zero_grad()
    print(rank, loss.item())
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as tmp:
        torch.multiprocessing.spawn(worker, args=(tmp,), nprocs=2)
