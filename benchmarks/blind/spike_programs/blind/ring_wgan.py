"""Fit a ring of Gaussians with a gradient-penalty Wasserstein GAN."""

import torch
from torch import nn

torch.manual_seed(61)
angles = torch.randint(0, 8, (8000,)) * torch.pi / 4
points = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(8000, 2)


def mlp(n_in, n_out):
    return nn.Sequential(
        nn.Linear(n_in, 48), nn.LeakyReLU(0.2), nn.Linear(48, 48), nn.LeakyReLU(0.2), nn.Linear(48, n_out)
    )


generator = mlp(4, 2)
critic = mlp(2, 1)
g_opt = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
c_opt = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.9))
for step in range(1100):
    real = points[torch.randint(0, 8000, (64,))]
    fake = generator(torch.randn(64, 4)).detach()
    mix = torch.lerp(real, fake, torch.rand(64, 1)).requires_grad_()
    slope = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)[0]
    c_loss = critic(fake).mean() - critic(real).mean() + ((slope.norm(dim=1) - 1) ** 2).mean()
    c_opt.zero_grad()
    c_loss.backward()
    c_opt.step()
    if step % 3 == 2:
        g_loss = -critic(generator(torch.randn(64, 4))).mean()
        g_opt.zero_grad()
        g_loss.backward()
        g_opt.step()
print("mean radius", fake.norm(dim=1).mean().item())
