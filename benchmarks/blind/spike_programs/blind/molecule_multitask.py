"""Alternate between solubility and toxicity tasks over a shared molecular encoder."""

import torch
from torch import nn

torch.manual_seed(89)
descriptors = torch.randn(5000, 32)
latent = torch.tanh(descriptors @ torch.randn(32, 6) * 0.2)
targets = {
    "solubility": 3 * latent @ torch.randn(6, 1) + 1.5 * torch.randn(5000, 1),
    "toxicity": (latent @ torch.randn(6, 1) > 1).float(),
}
criteria = {"solubility": nn.MSELoss(), "toxicity": nn.BCEWithLogitsLoss()}
encoder = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.GELU())
heads = nn.ModuleDict({name: nn.Linear(32, 1) for name in ("solubility", "toxicity", "permeability")})
opt = torch.optim.AdamW([{"params": encoder.parameters()}, {"params": heads.parameters(), "lr": 4e-3}], lr=2e-3)

for step in range(1200):
    task = "solubility" if torch.rand(()) < 0.15 else "toxicity"
    idx = torch.randint(0, 5000, (24,))
    loss = criteria[task](heads[task](encoder(descriptors[idx])), targets[task][idx])
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 200 == 0:
        print(step, task, loss.item())
