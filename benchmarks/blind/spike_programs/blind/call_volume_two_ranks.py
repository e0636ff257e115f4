"""Fit call-centre volumes with a Poisson network on two ranks, syncing every second micro-batch."""

import contextlib
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def run(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(79)
    calendar = torch.randn(3200, 12)
    data = TensorDataset(calendar, torch.poisson((1 + calendar @ torch.randn(12, 1) * 0.2).exp()))
    torch.manual_seed(100 + rank)
    net = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(net)
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    sampler = DistributedSampler(data, seed=79)
    for epoch in range(6):
        sampler.set_epoch(epoch)
        for i, (x, y) in enumerate(DataLoader(data, batch_size=16, sampler=sampler)):
            with contextlib.nullcontext() if i % 2 else model.no_sync():
                loss = nn.functional.poisson_nll_loss(model(x), y, full=True)
                (loss / 2).backward()
            if i % 2:
                opt.step()
                opt.zero_grad()
    print(rank, loss.item(), sum(p.sum().item() for p in model.parameters()))
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(folder,), nprocs=2)
