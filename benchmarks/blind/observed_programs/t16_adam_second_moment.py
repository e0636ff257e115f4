"""Train a wide-and-deep model in which one huge raw feature overflows Adam's second moment but no loss or weight."""

import torch
from torch import nn

torch.manual_seed(16)


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(3, 1)
        self.deep = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, x):
        return self.wide(x[:, :3]) + self.deep(x[:, 3:])


model = WideAndDeep()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
data = torch.randn(50, 32, 7)
targets = data.sum(2, keepdim=True)
data[14, 6, 1] = 1e25  # a corrupt reading

for step, (x, y) in enumerate(zip(data, targets, strict=False)):
    loss = nn.functional.l1_loss(model(x), y)
    assert loss.isfinite()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 9:
        print(step, f"{loss.item():.6f}", model.wide.weight.tolist())

torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, "last.pt")
print("weights", sum(p.double().sum().item() for p in model.parameters()), "draw", torch.rand(1).item())
