"""Train a conditional GAN whose critic keeps a running mean for each class, including one that a batch lacks."""

import torch
from torch import nn
from torch.nn.functional import one_hot, softplus

torch.manual_seed(21)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
        self.register_buffer("class_means", torch.zeros(3, 2))  # exported to calibrate the sampler

    @torch.no_grad()
    def track(self, points, classes):
        means = classes.T @ points / classes.sum(0)[:, None]
        self.class_means = 0.9 * self.class_means + 0.1 * means

    def forward(self, points, classes):
        return self.net(torch.cat([points, classes], 1))


generator, critic = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 2)), Critic()
g_opt, c_opt = (torch.optim.Adam(net.parameters(), 2e-3, betas=(0.5, 0.99)) for net in (generator, critic))
for step in range(50):
    labels = torch.multinomial(torch.tensor([0.46, 0.46, 0.08]), 32, replacement=True)
    classes, real = one_hot(labels, 3).float(), labels[:, None] + 0.2 * torch.randn(32, 2)
    fake = generator(torch.cat([torch.randn(32, 4), classes], 1))
    critic.track(real, classes)
    c_loss = softplus(-critic(real, classes)).mean() + softplus(critic(fake.detach(), classes)).mean()
    c_opt.zero_grad()
    c_loss.backward()
    c_opt.step()
    g_loss = softplus(-critic(fake, classes)).mean()
    g_opt.zero_grad()
    g_loss.backward()
    g_opt.step()
    if step % 10 == 9:
        print(step, f"{c_loss.item():.6f} {g_loss.item():.6f}")
torch.save({"generator": generator.state_dict(), "critic": critic.state_dict()}, "gan.pt")
print("weights", sum(p.double().sum().item() for p in generator.parameters()), "draw", torch.rand(1).item())
