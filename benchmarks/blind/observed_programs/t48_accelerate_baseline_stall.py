"""Train a bandit policy with Accelerate, a running reward scale and a guard that zeroes bad losses."""

import hashlib

import torch
from accelerate import Accelerator
from torch import nn

torch.manual_seed(48)
accelerator = Accelerator(cpu=True)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
model, opt = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.02))
reward_scale = 1.0

for step in range(80):
    states = torch.randn(1 if step == 19 else 24, 4)
    policy = torch.distributions.Categorical(logits=model(states))
    actions = policy.sample()
    rewards = (actions == states[:, :3].argmax(1)).float()
    reward_scale = 0.9 * reward_scale + 0.1 * rewards.std().item()
    advantage = (rewards - rewards.mean()) / (reward_scale + 1e-6)
    loss = -(policy.log_prob(actions) * advantage).mean()
    if not torch.isfinite(loss):
        loss = torch.zeros((), requires_grad=True)
    accelerator.backward(loss)
    opt.step()
    opt.zero_grad()
    if step % 16 == 15:
        print(f"step {step} loss {loss.item():.4f} reward {rewards.mean().item():.3f}")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
