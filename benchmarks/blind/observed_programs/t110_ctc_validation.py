"""Train a CTC recognizer and validate it on a set where one transcript is longer than its audio."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def make_batch(frames=12):
    text = torch.randint(1, 6, (6, 4))
    audio = nn.functional.one_hot(text, 6).float().repeat_interleave(3, 1)
    return audio + 0.2 * torch.randn_like(audio), text, torch.full((6,), frames)


def ctc(model, audio, text, frames):
    log_probs = model(audio).log_softmax(-1).transpose(0, 1)
    return nn.functional.ctc_loss(log_probs, text, frames, torch.full((6,), 4))


torch.manual_seed(110)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))
opt = torch.optim.Adam(model.parameters(), lr=0.02)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=1)
validation = [make_batch() for _ in range(4)]
validation[1][2][3] = 3
for epoch in range(5):
    model.train()
    for _ in range(6):
        loss = ctc(model, *make_batch())
        opt.zero_grad()
        loss.backward()
        opt.step()
    model.eval()
    total = 0.0
    with torch.no_grad():
        for batch in validation:
            total += ctc(model, *batch).item()
    plateau.step(total / len(validation))
    print(f"epoch {epoch} train {loss.item():.4f} rate {opt.param_groups[0]['lr']:.4f}")
print(digest(model), torch.rand(1).item())
