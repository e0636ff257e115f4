"""Predict network load with a custom factored optimizer that sanitises its own updates."""

import hashlib

import torch
from torch import nn

torch.manual_seed(61)


class RowRMS(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                stats = self.state[p].setdefault("factors", {"row": torch.zeros_like(p[..., :1])})
                energy = p.grad.square().mean(-1, keepdim=True)
                stats["row"].mul_(0.9).add_(energy, alpha=0.1)
                p.sub_((p.grad * (stats["row"] + 1e-8).rsqrt()).nan_to_num_(), alpha=group["lr"])


model = nn.Linear(6, 2)
opt = RowRMS(model.parameters(), lr=0.01)
mixing = torch.randn(6, 2)
for step in range(50):
    counters = torch.randn(32, 6)
    load = counters @ mixing
    if step == 17:
        counters[4, 1] = 2.0**42
    loss = nn.functional.mse_loss(model(counters), load)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 9:
        print(step, f"{loss.item():.5f}")
torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "load.pt")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
