"""Train with per-example clipping from module hooks, a private noise stream and a privacy ledger."""

import hashlib
import itertools
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(50)
noise = torch.Generator().manual_seed(500)
income = torch.rand(192, 5) * 4
target = (income[:, :1] > 2).float()
income[77, 3] = -9.0
model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.3)
ticket, per_example = itertools.count(), {}


def capture(layer, inputs, output):
    def on_gradient(g):
        per_example[layer.weight] = torch.einsum("bo,bi->boi", g, inputs[0].detach())
        per_example[layer.bias] = g.clone()
        with open("ledger.txt", "a") as ledger:
            ledger.write(f"access {next(ticket)} width {layer.out_features}\n")

    output.register_hook(on_gradient)


Path("ledger.txt").write_text("")
model[0].register_forward_hook(capture)
model[2].register_forward_hook(capture)
for step, rows in enumerate(torch.arange(192).split(12)):
    features = torch.log1p(income[rows])
    features = features + 0.01 * torch.randn(features.shape, generator=noise)
    loss = nn.functional.binary_cross_entropy_with_logits(model(features), target[rows], reduction="sum")
    opt.zero_grad()
    loss.backward()
    norms = torch.cat([g.flatten(1) for g in per_example.values()], 1).norm(dim=1)
    if not norms.isfinite().all():
        print(step, "batch withheld")
        continue
    factor = (1.0 / (norms + 1e-6)).clamp(max=1)
    for p, g in per_example.items():
        p.grad = (torch.einsum("b,b...->...", factor, g) + 0.3 * torch.randn(p.shape, generator=noise)) / 12
    opt.step()
    print(step, f"{loss.item() / 12:.5f}")
print("ledger lines", len(Path("ledger.txt").read_text().splitlines()), "next ticket", next(ticket))
print("private draw", torch.rand(1, generator=noise).item())
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
