"""Train a fraud classifier on rare positives and write its final metrics to a report."""

import hashlib
import json
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(65)
x = torch.randn(600, 10)
y = (torch.rand(600) < 0.04).float()
model = nn.Linear(10, 1)
opt = torch.optim.Adagrad(model.parameters(), lr=0.2, weight_decay=0.02)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[:400], y[:400]), 50, shuffle=True)


@torch.no_grad()
def evaluate():
    logits = model(x[400:]).squeeze(1)
    flagged, actual = logits > 0, y[400:].bool()
    loss = nn.functional.binary_cross_entropy_with_logits(logits, y[400:])
    precision = (flagged & actual).sum() / flagged.sum()
    accuracy = (flagged == actual).float().mean()
    return {name: v.item() for name, v in {"precision": precision, "loss": loss, "accuracy": accuracy}.items()}


reports = [evaluate()]
for epoch in range(6):
    for features, label in loader:
        opt.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(features).squeeze(1), label).backward()
        opt.step()
    reports.append(evaluate())
    print(epoch, "loss {loss:.4f} accuracy {accuracy:.3f}".format(**reports[-1]))
Path("report.json").write_text(json.dumps(reports))
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in model.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
