"""Run quantisation-aware training on one head of a two-head network and print the observer ranges."""

import hashlib
import warnings

import torch
from torch import nn
from torch.ao import quantization as tq

warnings.simplefilter("ignore")
torch.manual_seed(53)


class KeywordNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant = tq.QuantStub()
        self.body = nn.Sequential(nn.Linear(12, 16), nn.ReLU())
        self.heads = nn.ModuleDict({"keyword": nn.Linear(16, 3), "speaker": nn.Linear(16, 5)})
        self.dequant = tq.DeQuantStub()

    def forward(self, x, head):
        return self.dequant(self.heads[head](self.body(self.quant(x))))


model = KeywordNet()
model.qconfig = tq.get_default_qat_qconfig("fbgemm", version=0)
tq.prepare_qat(model, inplace=True)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(40):
    if step == 30:
        model.apply(tq.disable_observer)
    x = torch.randn(32, 12)
    loss = nn.functional.cross_entropy(model(x, "keyword"), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 10 == 9:
        print(step, f"{loss.item():.5f}")
for name, module in model.named_modules():
    if isinstance(module, tq.MovingAverageMinMaxObserver):
        print(name, module.min_val.item(), module.max_val.item())
torch.save(model.state_dict(), "qat.pt")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
