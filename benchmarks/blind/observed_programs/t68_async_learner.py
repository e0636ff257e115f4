"""Feed an online Q-learner from an asyncio service that runs each update in a worker thread."""

import asyncio
import hashlib

import torch
from torch import nn

torch.manual_seed(68)
q = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.RMSprop(q.parameters(), lr=0.005)


def learn(state, action, reward):
    loss = nn.functional.huber_loss(q(state).gather(1, action), reward)
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss.item()


async def experience():
    for _ in range(30):
        state = torch.randn(16, 3)
        with torch.no_grad():
            action = torch.multinomial(q(state).softmax(1), 1)
        yield state, action, state.gather(1, action)


async def serve():
    losses = [await asyncio.to_thread(learn, *batch) async for batch in experience()]
    print("losses", [round(value, 5) for value in losses[::6]])


asyncio.run(serve())
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in q.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
