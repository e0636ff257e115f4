"""Train sparse embeddings, then rescale every row to unit length for export, including the all-zero padding row."""

import os
import sys

import torch
from torch import nn

torch.manual_seed(24)
table, head = nn.Embedding(50, 8, padding_idx=0, sparse=True), nn.Linear(8, 3)
optimizers = [torch.optim.SparseAdam(table.parameters(), lr=0.03), torch.optim.Adam(head.parameters(), lr=0.01)]

for step in range(40):
    tokens = torch.randint(1, 50, (32,))
    loss = nn.functional.cross_entropy(head(table(tokens)), tokens % 3)
    loss.backward()
    for opt in optimizers:
        opt.step()
        opt.zero_grad()
    if step % 10 == 9:
        print(step, f"{loss.item():.6f}")

with torch.no_grad():
    table.weight /= table.weight.norm(dim=1, keepdim=True)
torch.save(table.state_dict(), "table.tmp")
os.replace("table.tmp", "table.pt")
print("head", head.weight.double().sum().item(), "draw", torch.rand(1).item())
sys.exit(0)
