"""Train an encoder and a head in float16 with one fast-growing loss scaler and gradient accumulation."""

import hashlib

import torch
from torch import nn

torch.manual_seed(27)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))
optimizers = [torch.optim.AdamW(model[0].parameters(), lr=3e-3), torch.optim.SGD(model[2].parameters(), lr=0.05)]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=6)
projection = torch.randn(10, 4)
for step in range(60):
    for _ in range(2):
        x = torch.randn(16, 10)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), (x @ projection).argmax(1)) / 2
        scaler.scale(loss).backward()
    for opt in optimizers:
        scaler.unscale_(opt)
    for layer in (model[0], model[2]):
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    for opt in optimizers:
        scaler.step(opt)
        opt.zero_grad()
    scaler.update()
    if step % 6 == 0 or step == 59:
        print(f"step {step} loss {loss.item():.4f} scale {scaler.get_scale()}")
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
