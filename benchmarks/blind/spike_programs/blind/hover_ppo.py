"""Hold a drone at its set altitude with PPO on vectorised simulators."""

import torch
from torch import nn

torch.manual_seed(71)
actor = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
log_std = nn.Parameter(torch.zeros(1))
params = [*actor.parameters(), *critic.parameters(), log_std]
opt = torch.optim.Adam(params, lr=3e-3, eps=1e-5)


def policy(obs):
    return torch.distributions.Normal(actor(obs), log_std.exp())


@torch.no_grad()
def rollout():
    obs = torch.randn(16, 2)
    steps = []
    for _ in range(24):
        action = policy(obs).sample()
        speed = 0.8 * obs[:, 1:] + 0.3 * action.clamp(-2, 2)
        height = obs[:, :1] + 0.3 * speed
        steps.append([obs, action, policy(obs).log_prob(action), -0.2 * height.abs()])
        obs = torch.cat([height, speed], 1)
    future = critic(obs)
    for item in reversed(steps):
        future = item[3] + 0.9 * future
        item.extend([future, future - critic(item[0])])
    return [torch.cat(column) for column in zip(*steps)]


for iteration in range(45):
    obs, action, old_logp, reward, returns, advantage = rollout()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for epoch in range(3):
        for idx in torch.randperm(len(obs)).split(64):
            ratio = (policy(obs[idx]).log_prob(action[idx]) - old_logp[idx]).exp()
            gain = torch.min(ratio * advantage[idx], ratio.clamp(0.8, 1.2) * advantage[idx]).mean()
            loss = 0.5 * nn.functional.mse_loss(critic(obs[idx]), returns[idx]) - gain
            opt.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(params, 0.5)
            opt.step()
    if iteration % 11 == 0:
        print(iteration, reward.mean().item())
