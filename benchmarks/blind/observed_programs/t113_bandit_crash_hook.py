"""Train a bandit policy with a custom exception hook until a last batch of one row fails."""

import hashlib
import sys

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


torch.manual_seed(113)
policy = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 4))
opt = torch.optim.Adam(policy.parameters(), lr=0.02)


def report_crash(kind, error, trace):
    functions = []
    while trace is not None:
        functions.append(trace.tb_frame.f_code.co_name)
        trace = trace.tb_next
    print("crash", kind.__name__, "in", functions)
    torch.save(policy.state_dict(), "emergency.pt")
    print(digest(policy), torch.rand(1).item())


def update(context):
    logits = policy(context).squeeze()
    actions = torch.multinomial(logits.softmax(1), 1)
    reward = (actions[:, 0] == context[:, :4].argmax(1)).float()
    loss = -((reward - reward.mean()) * logits.log_softmax(1).gather(1, actions)[:, 0]).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    return reward.mean().item()


sys.excepthook = report_crash
for step, context in enumerate(torch.randn(513, 5).split(32)):
    print(f"step {step} reward {update(context):.3f}")
