"""Train in float16 with gradient accumulation and clipping while the loss scaler finds its scale."""

import torch
from torch import nn

torch.manual_seed(2)
x = torch.randn(512, 12)
y = (x[:, :3].sum(1) > 0).long()
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 2))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 80)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=15)
backoffs = 0

for micro in range(160):
    rows = torch.randint(len(x), (32,))
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows]) / 2
    scaler.scale(loss).backward()
    if micro % 2 == 0:
        continue
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    before = scaler.get_scale()
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    if scaler.get_scale() < before:
        backoffs += 1
    else:
        schedule.step()
    if micro % 20 == 19:
        print(micro, f"{loss.item():.6f}", scaler.get_scale())

print("backoffs", backoffs, "lr", schedule.get_last_lr())
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
