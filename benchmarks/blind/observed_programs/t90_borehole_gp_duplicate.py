"""Refit a Gaussian process with L-BFGS as new borehole measurements arrive."""

import hashlib

import torch
from torch import nn


class Process(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_length = nn.Parameter(torch.tensor(-1.0))
        self.log_scale = nn.Parameter(torch.tensor(0.0))

    def forward(self, sites, grade):
        distance = (sites[:, None] - sites).abs()
        kernel = (self.log_scale - distance / self.log_length.exp()).exp()
        factor = torch.linalg.cholesky(kernel - 1e-4 * torch.eye(len(sites)))
        solved = torch.cholesky_solve(grade[:, None], factor).squeeze(1)
        return (0.5 * grade @ solved + factor.diag().log().sum()) / len(sites)


torch.manual_seed(90)
model = Process()
sites = torch.linspace(0, 5, 8)


def closure():
    model.zero_grad()
    loss = model(sites, (2 * sites).sin())
    loss.backward()
    return loss


try:
    for site in (1.1, 3.2, 4.6, 3.2, 0.3):
        sites = torch.cat([sites, torch.tensor([site])])
        opt = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=5)
        print(len(sites), f"{opt.step(closure).item():.5f}")
finally:
    print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
    print(torch.rand(1).item())
