"""Learn product-title embeddings with an in-batch contrastive loss on two ranks."""

import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 16))

    def forward(self, x):
        return nn.functional.normalize(self.net(x), dim=1)

    def pair_loss(self, a, b):
        return nn.functional.cross_entropy(self(a) @ self(b).T / 0.1, torch.arange(len(a)))


def run(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(23)
    left = torch.randn(6400, 20)
    data = TensorDataset(left, left + 0.6 * torch.randn(6400, 20))
    sampler = DistributedSampler(data)
    model = nn.parallel.DistributedDataParallel(Encoder())
    opt = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for a, b in DataLoader(data, batch_size=32, sampler=sampler):
            loss = model.module.pair_loss(a, b)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(rank, loss.item(), sum(p.sum().item() for p in model.parameters()))
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(folder,), nprocs=2)
