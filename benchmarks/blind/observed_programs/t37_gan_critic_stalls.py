"""Train a GAN whose critic update is guarded and whose penalty weight follows a schedule that runs out."""

import hashlib

import torch
from torch import nn

torch.manual_seed(37)
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.Softplus(), nn.Linear(16, 1))
opt_g = torch.optim.Adam(generator.parameters(), lr=2e-3)
opt_c = torch.optim.Adam(critic.parameters(), lr=2e-3)
DECAY_STEPS = 25

for step in range(90):
    real = (torch.randn(32, 2) * 0.3 + 1).requires_grad_()
    fake = generator(torch.randn(32, 4))
    score = critic(real)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    weight = torch.sqrt(torch.tensor(1 - step / DECAY_STEPS))
    loss_c = nn.functional.softplus(-score).mean() + nn.functional.softplus(critic(fake.detach())).mean()
    loss_c = loss_c + weight * slope.square().sum(1).mean()
    opt_c.zero_grad()
    loss_c.backward()
    if all(p.grad.isfinite().all() for p in critic.parameters()):
        opt_c.step()
    loss_g = nn.functional.softplus(-critic(fake)).mean()
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    if step % 15 == 14:
        print(f"step {step} generator loss {loss_g.item():.4f}")
state = b"".join(t.numpy().tobytes() for t in generator.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
