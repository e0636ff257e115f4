"""Train a denoiser in float16 with a loss scaler, an EMA copy and a zero terminal SNR schedule."""

import hashlib

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(56)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Dropout(0.05), nn.Linear(32, 2))
        self.register_buffer("alpha_bar", torch.linspace(0.999, 0, 20))
        self.register_buffer("x0_bounds", torch.tensor([float("-inf"), float("inf")]))

    def forward(self, x, t):
        return self.net(torch.cat([x, t[:, None] / 20], 1))


model = Denoiser()
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=12)
for step in range(90):
    x0, noise, t = torch.randn(32, 2).sign(), torch.randn(32, 2), torch.randint(20, (32,))
    a = model.alpha_bar[t, None]
    x0 = x0.clamp(*model.x0_bounds)
    with torch.autocast("cpu", dtype=torch.float16):
        velocity = model(a.sqrt() * x0 + (1 - a).sqrt() * noise, t)
        loss = nn.functional.mse_loss(velocity, a.sqrt() * noise - (1 - a).sqrt() * x0)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    before = scaler.get_scale()
    scaler.step(opt)
    scaler.update()
    if scaler.get_scale() >= before:
        ema.update_parameters(model)
    if scaler.get_scale() != before:
        print(step, f"loss {loss.item():.4f} scale {scaler.get_scale():.0f}")
print("averaged", ema.n_averaged.item())
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in ema.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
