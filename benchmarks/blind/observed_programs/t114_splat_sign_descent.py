"""Fit point positions with a hand-written sign update that keeps a momentum in optimizer state."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                momentum.lerp_(p.grad, 0.1)
                p.sub_(group["lr"] * momentum.sign())


def render(points, pixels):
    radius = (pixels[:, None] - points[None]).square().sum(-1).sqrt()
    return torch.exp(-4 * radius).sum(1)


torch.manual_seed(114)
pixels = torch.cartesian_prod(torch.linspace(0, 1, 9), torch.linspace(0, 1, 9))
target = render(torch.rand(6, 2), pixels)
scene = nn.ParameterList([nn.Parameter(torch.rand(5, 2))])
opt = SignMomentum(scene.parameters(), lr=0.005)
for step in range(40):
    error = render(torch.cat(list(scene)), pixels) - target
    loss = error.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step == 19:
        # Add a point at the pixel that is most too dark.
        scene.append(nn.Parameter(pixels[error.argmin()].clone()[None]))
        opt.add_param_group({"params": [scene[-1]]})
    if step % 8 == 7:
        print(f"step {step} loss {loss.item():.5f} points {sum(len(p) for p in scene)}")
print(digest(scene), torch.rand(1).item())
