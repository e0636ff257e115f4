"""Steer a warehouse robot to its dock with DQN, replay and a target network."""

import copy
import random

import torch
from torch import nn

random.seed(67)
torch.manual_seed(67)
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
cells = torch.eye(25)
q_net = nn.Sequential(nn.Linear(25, 64), nn.ReLU(), nn.Linear(64, 4))
target = copy.deepcopy(q_net).requires_grad_(False)
opt = torch.optim.Adam(q_net.parameters(), lr=2e-3)
replay = []
state = 0
docked = []
for t in range(1500):
    with torch.no_grad():
        explore = random.random() < max(0.1, 1 - t / 900)
        action = random.randrange(4) if explore else int(q_net(cells[state]).argmax())
    row = min(4, max(0, state // 5 + MOVES[action][0]))
    col = min(4, max(0, state % 5 + MOVES[action][1]))
    done = (row, col) == (4, 4)
    replay.append((state, action, 1.0 if done else -0.02, row * 5 + col, float(done)))
    docked.append(done)
    state = random.randrange(24) if done else row * 5 + col
    if t < 150:
        continue
    s, a, r, s2, d = map(torch.tensor, zip(*random.sample(replay, 32)))
    goal = r + 0.9 * (1 - d) * target(cells[s2]).max(1).values
    loss = nn.functional.smooth_l1_loss(q_net(cells[s]).gather(1, a[:, None]).squeeze(1), goal)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if t % 100 == 0:
        target.load_state_dict(q_net.state_dict())
print("dockings", sum(docked[:300]), sum(docked[-300:]))
