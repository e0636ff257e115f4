"""Distil a frozen teacher into a student and leave out batches with a non-finite loss."""

import hashlib

import torch
from torch import nn

torch.manual_seed(60)
teacher = nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 4)).requires_grad_(False)
student = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 4))
opt = torch.optim.Adam(student.parameters(), lr=0.01)


def stream():
    for step in range(30):
        power = torch.rand(24, 8) + 0.05
        if step == 11:
            power[5, 2] = 0
        yield step, power


dropped = 0
for step, power in stream():
    features = power.log10()
    with torch.no_grad():
        soft = (teacher(features) / 2).softmax(1)
    loss = 4 * nn.functional.kl_div((student(features) / 2).log_softmax(1), soft, reduction="batchmean")
    if not loss.isfinite():
        dropped += 1
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 6 == 5:
        print(step, f"{loss.item():.5f}")
print("dropped", dropped)
torch.save({"teacher": teacher.state_dict(), "student": student.state_dict()}, "pair.pt")
digest = hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in student.parameters()))
print("weights", digest.hexdigest()[:16], "draw", torch.rand(1).item())
