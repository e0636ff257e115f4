"""Train a depth regressor in float16 with gradient accumulation and a loss scaler that grows fast."""

import hashlib

import torch
from torch import nn

torch.manual_seed(78)
model = nn.Sequential(nn.Linear(12, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 1))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=6)
applied = []
opt.register_step_post_hook(lambda *_: applied.append(True))
mixing = torch.randn(12, 1) / 3


def batches(count):
    for _ in range(count):
        patch = torch.randn(16, 12)
        yield patch, nn.functional.softplus(patch @ mixing)


for index, (patch, depth) in enumerate(batches(120), 1):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.smooth_l1_loss(model(patch), depth) / 2
    scaler.scale(loss).backward()
    if index % 2:
        continue
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    if index % 10 == 0:
        print(index, f"{loss.item():.5f}", scaler.get_scale(), "updates", len(applied))
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
