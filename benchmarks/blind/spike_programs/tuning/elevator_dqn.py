"""Learn to drive an elevator to a requested floor with deep Q-learning."""

import copy
import random

import torch
from torch import nn

torch.manual_seed(22)
random.seed(22)
eye = torch.eye(6)
net = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 3))
target = copy.deepcopy(net)
opt = torch.optim.Adam(net.parameters(), lr=2e-3)
replay = []
floor, goal, served = 0, 4, 0
for step in range(1400):
    state = torch.cat([eye[floor], eye[goal]])
    with torch.no_grad():
        action = random.randrange(3) if random.random() < max(0.1, 1 - step / 800) else int(net(state).argmax())
    done = action == 1 and floor == goal
    floor = min(5, max(0, floor + action - 1))
    reward = random.gauss(1.0 if done else -0.05, 0.05)
    replay.append((state, action, reward, torch.cat([eye[floor], eye[goal]]), float(done)))
    if done:
        goal = random.randrange(6)
        served += 1
    if len(replay) < 200:
        continue
    s, a, r, s2, d = torch.utils.data.default_collate(random.sample(replay, 32))
    with torch.no_grad():
        wanted = r.float() + 0.9 * (1 - d.float()) * target(s2).max(1).values
    loss = nn.functional.smooth_l1_loss(net(s).gather(1, a[:, None]).squeeze(1), wanted)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 100 == 0:
        target.load_state_dict(net.state_dict())
print(served, loss.item())
