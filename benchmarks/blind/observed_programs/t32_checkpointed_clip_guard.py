"""Train checkpointed dropout blocks and drop the update when gradient clipping raises an error."""

import hashlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(32)


class Clips(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(8), torch.tensor(0.0 if index == 41 else 1.0)


def main():
    model = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Tanh()) for _ in range(3))
    opt = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 24)
    loader = DataLoader(Clips(), batch_size=8, shuffle=True, num_workers=1)
    for epoch in range(2):
        for step, (x, gain) in enumerate(loader):
            h = x
            for block in model:
                h = h + checkpoint(block, h, use_reentrant=False)
            energy = ((h - x.flip(1)) * gain[:, None]).square().mean(1)
            loss = energy.sqrt().mean()
            opt.zero_grad()
            loss.backward()
            try:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            except RuntimeError:
                print("dropped", epoch, step, f"loss {loss.item():.4f}")
                continue
            opt.step()
            schedule.step()
        print(epoch, loss.item(), schedule.get_last_lr())
    state = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
    print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", torch.rand(1).item())


if __name__ == "__main__":
    main()
