"""Profile an ECG classifier, count its FLOPs, and export it between epochs."""

import hashlib

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.flop_counter import FlopCounterMode

torch.manual_seed(72)
model = nn.Sequential(nn.Conv1d(1, 6, 5), nn.GELU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(168, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
beats = torch.randn(64, 1, 32)
labels = (beats[:, 0, 10:14].sum(1) > 0).long()


def step():
    rows = torch.randint(64, (16,))
    with record_function("train_step"):
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(beats[rows]), labels[rows])
        loss.backward()
        opt.step()
    return loss.item()


print("warmup", [round(step(), 5) for _ in range(3)])
with profile(activities=[ProfilerActivity.CPU]) as prof:
    for _ in range(3):
        step()
counts = {event.key: event.count for event in prof.key_averages()}
print({key: counts.get(key) for key in ("train_step", "aten::addmm", "aten::convolution", "aten::mm")})
with FlopCounterMode(display=False) as flops:
    step()
print("flops", flops.get_total_flops())
model.eval()
exported = torch.export.export(model, (beats[:4],))
print([str(node.target) for node in exported.graph.nodes if node.op == "call_function"])
traced = torch.jit.trace(model, beats[:4])
print([node.kind() for node in traced.inlined_graph.nodes() if node.kind().startswith("aten")])
print("agree", torch.allclose(exported.module()(beats[:4]), traced(beats[:4])))
model.train()
print("after export", [round(step(), 5) for _ in range(5)])
weights = b"".join(t.detach().numpy().tobytes() for t in model.parameters())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", torch.rand(1).item())
