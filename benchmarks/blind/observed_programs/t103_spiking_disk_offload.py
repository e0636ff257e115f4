"""Train a spiking network with activations saved to disk and skip a silent recording."""

import hashlib
import itertools
import pathlib

import numpy as np
import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


rng = np.random.default_rng(103)
serial = itertools.count()


class Spike(torch.autograd.Function):
    backward_calls = 0

    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return (voltage > float(rng.normal(0, 0.05))).float()

    @staticmethod
    def backward(ctx, grad):
        Spike.backward_calls += 1
        return grad / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


def pack(tensor):
    name = f"activation_{next(serial)}.npy"
    np.save(name, tensor.detach().numpy())
    return name


torch.manual_seed(103)
net = nn.ModuleDict({"synapse": nn.Linear(10, 12), "readout": nn.Linear(12, 2)})
opt = torch.optim.RMSprop(net.parameters(), lr=5e-3)
for step in range(14):
    counts = torch.poisson(torch.full((8, 10), 0.0 if step == 6 else 2.0))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda name: torch.from_numpy(np.load(name))):
        rates = counts / counts.max()
        current = net["synapse"](rates)
        spikes = Spike.apply(current) + Spike.apply(1.5 * current - 0.2)
        loss = nn.functional.cross_entropy(net["readout"](spikes), (counts[:, 0] > 1).long())
    opt.zero_grad()
    loss.backward()
    try:
        nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)
        opt.step()
    except RuntimeError:
        print(f"step {step} skipped, loss {loss.item():.4f}")
    for path in pathlib.Path().glob("activation_*.npy"):
        path.unlink()
print("saved", next(serial), "backward calls", Spike.backward_calls)
print(digest(net), rng.random(), torch.rand(1).item())
