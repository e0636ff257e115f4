"""Train an autoencoder in the main thread, then a linear probe with hand-written updates in a pool thread."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

torch.manual_seed(20)
x = torch.randn(96, 8)
encoder, decoder = nn.Linear(8, 4), nn.Linear(4, 8)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2)


def fit_probe(codes, target):
    weight = torch.zeros(4, requires_grad=True)
    for _ in range(60):
        (gradient,) = torch.autograd.grad((codes @ weight - target).square().sum(), weight)
        with torch.no_grad():
            weight -= 0.5 * gradient
    torch.save(weight, "probe.pt")
    return weight.numel()


for step in range(30):
    opt.zero_grad()
    loss = nn.functional.mse_loss(decoder(encoder(x)), x)
    loss.backward()
    opt.step()
    if step % 10 == 9:
        print(step, f"{loss.item():.6f}")

with ThreadPoolExecutor(1) as pool:
    print("probe size", pool.submit(fit_probe, encoder(x).detach(), x[:, 0]).result())
print("weights", encoder.weight.double().sum().item(), "draw", torch.rand(1).item())
