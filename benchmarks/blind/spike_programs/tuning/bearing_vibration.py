"""Classify the wear of a bearing from a window of accelerometer readings."""

import torch
from torch import nn

torch.manual_seed(2)
n, micro, accum = 12800, 16, 2
label = torch.randint(5, (n,))
time = torch.linspace(0, 6.28, 64)
signal = torch.sin((3 + 2.5 * label[:, None]) * time + 6.28 * torch.rand(n, 1)) + 0.9 * torch.randn(n, 64)
signal = signal[:, None]
label[9136:9148] = (label[9136:9148] + 2) % 5
model = nn.Sequential(
    nn.Conv1d(1, 16, 9, stride=2),
    nn.ReLU(),
    nn.Conv1d(16, 24, 7, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Linear(24, 5),
)
opt = torch.optim.Adam(model.parameters(), lr=4e-3)
sched = torch.optim.lr_scheduler.StepLR(opt, 150, 0.6)
for i, start in enumerate(range(0, n, micro)):
    logits = model(signal[start : start + micro])
    loss = nn.functional.cross_entropy(logits, label[start : start + micro]) / accum
    loss.backward()
    if (i + 1) % accum == 0:
        opt.step()
        sched.step()
        opt.zero_grad()
print(loss.item() * accum)
