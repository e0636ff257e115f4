"""Train with fake quantization and keep an auxiliary head whose observer never sees data."""

import hashlib

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver

torch.manual_seed(30)


def quantizer():
    return FakeQuantize(observer=MovingAverageMinMaxObserver, quant_min=0, quant_max=255)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(quantizer(), nn.LazyLinear(16), nn.ReLU(), quantizer())
        self.head = nn.Linear(16, 2)
        self.aux = nn.Sequential(nn.Linear(16, 5), quantizer())

    def forward(self, x, aux=False):
        features = self.trunk(x)
        return self.aux(features) if aux else self.head(features)


model = Net()
model(torch.randn(32, 6))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(30):
    if step == 20:
        model.trunk[3].activation_post_process.reset_min_max_vals()
    x = torch.randn(32, 6)
    loss = nn.functional.cross_entropy(model(x), (x[:, 0] > x[:, 1]).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
for name, module in model.named_modules():
    if isinstance(module, MovingAverageMinMaxObserver):
        print(name, "range", module.min_val.item(), module.max_val.item())
print("loss", loss.item())
state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())
