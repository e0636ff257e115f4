"""Train a denoising diffusion model of pen strokes with accelerate and an EMA copy."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(73)
strokes = torch.sin(torch.linspace(0, 6.28, 16) + 6.28 * torch.rand(2403, 1)) * (0.5 + torch.rand(2403, 1))
alpha_bar = torch.cumprod(1 - torch.linspace(1e-4, 0.06, 200), 0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(18, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 16))
ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, opt, loader = accelerator.prepare(model, opt, DataLoader(strokes, batch_size=6, shuffle=True))

for epoch in range(4):
    for clean in loader:
        with accelerator.accumulate(model):
            level = alpha_bar[torch.randint(0, 200, (len(clean), 1))]
            noise = torch.randn_like(clean)
            noisy = level.sqrt() * clean + (1 - level).sqrt() * noise
            loss = nn.functional.mse_loss(model(torch.cat([noisy, level, (1 - level).sqrt()], 1)), noise)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
        if accelerator.sync_gradients:
            ema.update_parameters(model)
    print(epoch, loss.item())
