"""Train node embeddings from loader workers and drop the bad gradient of a self-loop."""

import hashlib

import torch
from torch import nn


def digest(model):
    data = b"".join(t.detach().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


class Edges(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        head = index % 40
        tail = head if index == 53 else (head + 1 + index // 40) % 40
        return head, tail, (head + int(torch.randint(5, 35, ()))) % 40


def distance(a, b):
    return (a - b).square().sum(-1).sqrt()


def main():
    torch.manual_seed(102)
    table = nn.Embedding(40, 6, sparse=True, max_norm=2.0)
    opt = torch.optim.SparseAdam(table.parameters(), lr=0.05)
    loader = torch.utils.data.DataLoader(Edges(), batch_size=12, num_workers=1, persistent_workers=True)
    seen = []
    table.weight.register_hook(lambda grad: seen.append(grad._nnz()))
    for epoch in range(3):
        for step, columns in enumerate(loader):
            head, tail, other = table(torch.stack(columns))
            loss = nn.functional.softplus(distance(head, tail) - distance(head, other)).mean()
            opt.zero_grad()
            loss.backward()
            if table.weight.grad.coalesce().values().isfinite().all():
                opt.step()
            else:
                print(f"epoch {epoch} step {step}: gradient dropped, loss {loss.item():.4f}")
    print("hook calls", len(seen), "rows", sum(seen), "loss", loss.item())
    print(digest(table), torch.rand(1).item())


if __name__ == "__main__":
    main()
