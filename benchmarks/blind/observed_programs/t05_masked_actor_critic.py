"""Train an actor and a critic on a corridor task in which illegal moves have a logit of minus infinity."""

import copy

import numpy as np
import torch
from torch import nn

torch.manual_seed(5)
rng = np.random.default_rng(5)
actor = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
target = copy.deepcopy(critic).requires_grad_(False)
actor_opt, critic_opt = torch.optim.Adam(actor.parameters(), 1e-2), torch.optim.RMSprop(critic.parameters(), 3e-3)
states, moves, best = torch.eye(6), torch.tensor([-1, 0, 1]), -float("inf")

for update in range(60):
    position = torch.from_numpy(rng.integers(0, 6, 32))
    reachable = position[:, None] + moves
    logits = actor(states[position]).masked_fill((reachable < 0) | (reachable > 5), -float("inf"))
    policy = torch.distributions.Categorical(logits=logits)
    action = policy.sample()
    after = position + moves[action]
    reward = after.float() / 5
    advantage = reward + 0.8 * target(states[after]).squeeze(1) - critic(states[position]).squeeze(1)
    critic_loss = advantage.square().mean()
    actor_loss = -(policy.log_prob(action) * advantage.detach()).mean() - 0.01 * policy.entropy().mean()
    for opt, loss in ((critic_opt, critic_loss), (actor_opt, actor_loss)):
        opt.zero_grad()
        loss.backward()
        opt.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=False):
            slow.lerp_(fast, 0.05)
    if update % 10 == 0:
        print(update, f"{actor_loss.item():.6f} {critic_loss.item():.6f}", best, policy.logits.min().item())
    best = max(best, reward.mean().item())

print("weights", [sum(p.double().sum().item() for p in net.parameters()) for net in (actor, critic, target)])
print("draws", rng.random(), torch.rand(1).item())
