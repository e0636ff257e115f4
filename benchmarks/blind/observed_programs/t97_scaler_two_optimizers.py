"""Train an autoencoder in float16 with two optimizers, accumulation and one loss scaler."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


torch.manual_seed(97)
encoder = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 4))
decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 12))
model = nn.Sequential(encoder, decoder)
opts = [torch.optim.Adam(encoder.parameters(), lr=5e-3), torch.optim.SGD(decoder.parameters(), lr=0.05)]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=12)
applied = [0, 0]
for index, opt in enumerate(opts):
    opt.register_step_post_hook(lambda *_, i=index: applied.__setitem__(i, applied[i] + 1))
basis = torch.randn(4, 12)
for step in range(46):
    for _ in range(2):
        x = torch.randn(16, 4) @ basis
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x), x) / 2
        scaler.scale(loss).backward()
    for opt in opts:
        scaler.step(opt)
        opt.zero_grad()
    scaler.update()
    if step % 5 == 0:
        print(f"step {step} loss {loss.item():.4f} scale {scaler.get_scale():.0f} applied {applied}")
print(digest(model), torch.rand(1).item())
