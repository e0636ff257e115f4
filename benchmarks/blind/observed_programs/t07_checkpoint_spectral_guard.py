"""Train checkpointed spectral-norm blocks with a distance loss, dropping updates whose gradient is not finite."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

torch.manual_seed(7)
calls = {"forward": 0, "backward": 0, "accumulated": 0}


def count(key):
    calls[key] += 1


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(spectral_norm(nn.Linear(8, 8)), nn.SiLU()) for _ in range(3))

    def forward(self, h):
        for block in self.blocks:
            h = h + checkpoint(block, h, use_reentrant=False)
        return h


model = Encoder()
model.blocks[0].register_forward_pre_hook(lambda *args: count("forward"))
model.blocks[2][0].bias.register_hook(lambda grad: count("backward"))
model.blocks[1][0].bias.register_post_accumulate_grad_hook(lambda p: count("accumulated"))
opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for step in range(30):
    anchor = torch.randn(16, 8)
    positive = anchor + 0.3 * torch.randn(16, 8)
    if step in (9, 21):
        positive[4] = anchor[4]  # the augmentation left this row unchanged
    left, right = model(torch.cat([anchor, positive])).chunk(2)
    loss = (left - right).square().sum(1).sqrt().mean()
    loss.backward()
    if torch.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0)):
        opt.step()
    else:
        print("dropped update", step)
    opt.zero_grad()
    if step % 5 == 0:
        print(step, f"{loss.item():.6f}")
print(calls, "state", sum(t.double().sum().item() for t in model.state_dict().values()), torch.rand(1).item())
