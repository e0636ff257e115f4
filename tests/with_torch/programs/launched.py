"""Trains on two ranks, however they are started. With --fault, sample 3 of worker 1's batch in step 5 is all zeros."""

import argparse
import hashlib
import os
import time

import torch
from torch import distributed, nn


class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)  # FAULT


def train(rank, options):
    if options.store:
        distributed.init_process_group("gloo", init_method=options.store, rank=rank, world_size=2)
    else:
        store, rank, size = next(distributed.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # gloo would find the last attempt's addresses.
        distributed.init_process_group(
            "gloo", store=distributed.PrefixStore(attempt, store), rank=rank, world_size=size
        )
        options.fault &= attempt == "0"
    torch.manual_seed(0)
    model = nn.Sequential(Unit(), nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    model = model if options.outlives else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    try:
        for step in range(10):
            x = torch.rand(8, 4)
            if (rank, step) == (1, 5):
                x[3] *= not options.fault
                while options.outlives and not os.path.exists(options.outlives):
                    time.sleep(0.05)
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
        digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
        os.write(1, f"rank {rank} step {step} finite {weights.isfinite().all().item()} {digest}\n".encode())
    # If the model outlives the group, PyTorch may deadlock: it joins gloo's threads while it holds the GIL.
    del model
    distributed.destroy_process_group()


def parsed(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--start", help="The start method, if this process starts the ranks.")
    parser.add_argument("--store", help="The init_method. Without one, the launcher's variables count.")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--outlives", help="Worker 1 trains on its own, and in step 5 waits for this file.")
    parser.add_argument("--fault", action="store_true")
    return parser.parse_args(arguments)


def main(options):
    if options.start:
        torch.multiprocessing.start_processes(train, (options,), 2, start_method=options.start)
    else:
        train(options.rank, options)


if __name__ == "__main__":
    main(parsed())
