"""Train PPO on a masked contextual bandit whose rewards start after a warm-up."""

import hashlib

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(54)
actor, critic = nn.Linear(4, 4), nn.Linear(4, 1)
weights = [*actor.parameters(), *critic.parameters()]
opt = torch.optim.Adam(weights, lr=0.03, eps=1e-5)


def policy(obs, legal):
    return Categorical(logits=actor(obs).masked_fill(~legal, float("-inf")))


for update in range(12):
    with torch.no_grad():
        obs, legal = torch.randn(64, 4), torch.rand(64, 4) > 0.4
        legal[:, 0] = True
        old = policy(obs, legal)
        action = old.sample()
        old_logp, value = old.log_prob(action), critic(obs).squeeze(1)
        reward = obs.gather(1, action[:, None]).squeeze(1) * (update >= 3)
        advantage = reward - value
    for epoch in range(4):
        new = policy(obs, legal)
        ratio = (new.log_prob(action) - old_logp).exp()
        kl = (ratio - 1 - ratio.log()).mean()
        surrogate = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        loss = surrogate + 0.5 * (critic(obs).squeeze(1) - reward).square().mean() - 0.01 * new.entropy().mean()
        if kl > 0.01:
            print("  trust region reached in epoch", epoch)
            break
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        opt.step()
    explained = 1 - advantage.var() / reward.var()
    print(update, f"reward {reward.mean():.4f} explained variance {explained.item():.4f}")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in weights))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
