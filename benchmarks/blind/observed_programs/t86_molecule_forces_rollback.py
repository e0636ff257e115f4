"""Fit a pair potential to forces and restore a snapshot when the weights become non-finite."""

import contextlib
import hashlib
import io

import torch
from torch import nn

torch.manual_seed(86)
model = nn.Sequential(nn.Linear(1, 12), nn.Softplus(), nn.Linear(12, 1, bias=False))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
first, second = torch.triu_indices(4, 4, 1)


@contextlib.contextmanager
def transaction(label):
    snapshot = io.BytesIO()
    torch.save((model.state_dict(), opt.state_dict()), snapshot)
    yield
    if not nn.utils.parameters_to_vector(model.parameters()).isfinite().all():
        snapshot.seek(0)
        weights, moments = torch.load(snapshot)
        model.load_state_dict(weights)
        opt.load_state_dict(moments)
        print("restored", label)


for shard in range(6):
    with transaction(shard):
        for index in range(4):
            atoms = torch.randn(8, 4, 3)
            if (shard, index) == (2, 1):
                atoms[0, 1] = atoms[0, 0]
            target = -(atoms - atoms.mean(1, keepdim=True))
            atoms.requires_grad_()
            distance = (atoms[:, first] - atoms[:, second]).square().sum(-1, keepdim=True).sqrt()
            (slope,) = torch.autograd.grad(model(distance).sum(), atoms, create_graph=True)
            loss = nn.functional.mse_loss(-slope, target)
            opt.zero_grad()
            loss.backward()
            opt.step()
    print(shard, f"{loss.item():.5f}")
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
