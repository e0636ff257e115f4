"""Generate plausible store locations around six towns with a GAN."""

import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(21)
angle = torch.randint(6, (6000,)) * torch.pi / 3
stores = torch.stack([angle.cos(), angle.sin()], 1) * 1.5 + 0.25 * torch.randn(6000, 2)


def mlp(a, b):
    return nn.Sequential(nn.Linear(a, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, b))


gen, disc = mlp(8, 2), mlp(2, 1)
gen_opt = torch.optim.Adam(gen.parameters(), lr=1e-3, betas=(0.5, 0.99))
disc_opt = torch.optim.Adam(disc.parameters(), lr=2e-3, betas=(0.5, 0.99))
for step in range(700):
    real = stores[torch.randint(6000, (48,))]
    fake = gen(torch.randn(48, 8))
    disc_loss = softplus(-disc(real)).mean() + softplus(disc(fake.detach())).mean()
    disc_opt.zero_grad()
    disc_loss.backward()
    disc_opt.step()
    gen_loss = softplus(-disc(fake)).mean()
    gen_opt.zero_grad()
    gen_loss.backward()
    gen_opt.step()
print(gen(torch.randn(2000, 8)).std(0).tolist(), stores.std(0).tolist())
