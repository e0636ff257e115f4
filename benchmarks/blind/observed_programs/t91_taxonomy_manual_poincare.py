"""Train Poincare embeddings of a taxonomy with a manual Riemannian update and no optimizer."""

import hashlib

import torch

torch.manual_seed(91)
table = (0.05 * torch.randn(41, 3)).requires_grad_()
children = torch.arange(1, 40)
edges = torch.stack([children, (children - 1) // 3], 1)
aliases = torch.tensor([[40, 40]])  # An imported term lists itself as its parent.


def distance(u, v):
    ratio = (u - v).square().sum(-1) / ((1 - u.square().sum(-1)) * (1 - v.square().sum(-1)))
    return torch.acosh(1 + 2 * ratio)


def update(pairs):
    child, parent = table[pairs[:, 0]], table[pairs[:, 1]]
    other = table[(pairs[:, 0] + torch.randint(1, 39, (len(pairs),))) % 40].detach()
    loss = torch.relu(1 + distance(child, parent) - distance(child, other)).mean()
    (grad,) = torch.autograd.grad(loss, table)
    metric = (1 - table.data.square().sum(1, keepdim=True)).square() / 4
    table.data -= 0.5 * metric * grad
    table.data = table.data.renorm(2, 0, 0.95)
    return loss.item()


for epoch in range(14):
    pairs = torch.cat([edges, aliases]) if epoch == 6 else edges
    print(epoch, f"{update(pairs):.5f}")
weights = table.detach().numpy().tobytes()
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
