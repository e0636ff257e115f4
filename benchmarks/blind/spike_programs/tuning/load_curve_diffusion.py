"""Train a denoising diffusion model of daily electricity load curves."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(23)
hours = torch.linspace(0, 6.28, 24)
curves = torch.sin(hours + torch.randn(3003, 1) * 0.5) * (0.5 + torch.rand(3003, 1)) + 0.05 * torch.randn(3003, 24)
alpha = torch.cumprod(1 - torch.linspace(1e-4, 0.04, 200), 0)
model = nn.Sequential(nn.Linear(40, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 24))
ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
sched = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 300, eta_min=2e-5)
freq = torch.logspace(-2.5, -0.5, 8)
for epoch in range(3):
    for clean in DataLoader(curves, batch_size=8, shuffle=True):
        t = torch.randint(200, (len(clean), 1))
        noise = torch.randn_like(clean)
        noisy = alpha[t].sqrt() * clean + (1 - alpha[t]).sqrt() * noise
        loss = nn.functional.mse_loss(model(torch.cat([noisy, (t * freq).sin(), (t * freq).cos()], 1)), noise)
        opt.zero_grad()
        loss.backward()
        opt.step()
        sched.step()
        ema.update_parameters(model)
    print(epoch, loss.item())
