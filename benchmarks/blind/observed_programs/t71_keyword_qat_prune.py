"""Prune a keyword spotter, train it with fake quantization, and write its fx graph."""

import hashlib
from pathlib import Path

import torch
from torch import fx, nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver
from torch.nn.utils import prune


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 12, 3)
        self.quant = FakeQuantize()
        self.head = nn.Linear(12, 4)
        self.export_range = MinMaxObserver()  # The export tool calibrates this later.

    def forward(self, x):
        return self.head(self.quant(self.conv(x).relu()).mean(-1))


class Tracer(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, FakeQuantize) or super().is_leaf_module(module, name)


torch.manual_seed(71)
model = Spotter()
x = torch.randn(96, 8, 20)
y = x[:, :4].mean(-1).argmax(1)
opt = torch.optim.AdamW(model.parameters(), lr=0.02)
for stage in range(3):
    prune.l1_unstructured(model.conv, "weight", amount=0.2)
    for xb, yb in zip(x.split(12), y.split(12), strict=True):
        loss = nn.functional.cross_entropy(model(xb), yb)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(stage, f"{loss.item():.5f}", "kept", int(model.conv.weight_mask.sum()), "scale", model.quant.scale.item())
prune.remove(model.conv, "weight")
model.quant.disable_observer()
graph = fx.GraphModule(model, Tracer().trace(model))
Path("spotter_graph.txt").write_text(graph.code)
print([node.name for node in graph.graph.nodes], torch.equal(graph(x), model(x)))
print("hooks", [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.children()])
weights = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
