"""Train a pricing policy with REINFORCE, a running baseline and a guard around each update."""

import hashlib

import torch
from torch import nn


class Agent:
    def __init__(self):
        self.policy = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 4))
        self.opt = torch.optim.Adam(self.policy.parameters(), lr=0.02)
        self.baseline = 0.0

    def act(self, state):
        choice = torch.distributions.Categorical(logits=self.policy(state))
        action = choice.sample()
        return action, choice.log_prob(action)

    def learn(self, log_prob, reward):
        self.baseline = 0.9 * self.baseline + 0.1 * reward.mean().item()
        self.opt.zero_grad()
        (-(reward - self.baseline) * log_prob).mean().backward()
        try:
            nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0, error_if_nonfinite=True)
        except RuntimeError:
            return
        self.opt.step()


torch.manual_seed(85)
agent = Agent()
for day in range(50):
    state = torch.randn(24, 3)
    action, log_prob = agent.act(state)
    revenue = 1.0 + (action == (state[:, 0] > 0).long())
    if day == 20:
        revenue[7] = 0  # One shop is closed.
    reward = revenue.log()
    agent.learn(log_prob, reward)
    if day % 10 == 9:
        print(day, f"revenue {revenue.mean():.3f}")
weights = b"".join(t.detach().numpy().tobytes() for t in agent.policy.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
