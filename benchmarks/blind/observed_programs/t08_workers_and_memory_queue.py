"""Train from loader workers while the model pops noise from a queue, leaving out batches that are all padding."""

import queue
import threading

import numpy as np
import torch
from torch import nn


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        tokens = torch.randint(20, (6,))
        return tokens, torch.full((6,), -100) if 40 <= index < 48 else tokens % 4


class Tagger(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.embed, self.head, self.noise = nn.Embedding(20, 8), nn.Linear(8, 4), noise

    def forward(self, tokens):
        return self.head(self.embed(tokens) + self.noise.get(timeout=5))


def produce(noise):
    rng = np.random.default_rng(8)
    for _ in range(24):
        noise.put(torch.from_numpy(rng.normal(0, 0.1, 8).astype("float32")))


if __name__ == "__main__":
    torch.manual_seed(8)
    noise = queue.Queue(maxsize=4)
    producer = threading.Thread(target=produce, args=(noise,), daemon=True)
    model = Tagger(noise)
    opt = torch.optim.Adam(model.parameters(), lr=0.03)
    loader = torch.utils.data.DataLoader(Sentences(), batch_size=8, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        for index, (tokens, tags) in enumerate(loader):
            if epoch == index == 0:
                producer.start()
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tags.flatten())
            if loss.isnan():
                print("no labels in batch", epoch, index)
                continue
            opt.zero_grad()
            loss.backward()
            opt.step()
            print(epoch, index, f"{loss.item():.6f}")
    producer.join()
    print("left", noise.qsize(), sum(p.double().sum().item() for p in model.parameters()), torch.rand(1).item())
