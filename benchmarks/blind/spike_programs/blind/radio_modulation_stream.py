"""Recognise carrier bands from a stream of simulated radio bursts in Lightning."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Bursts(IterableDataset):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        while True:
            band = int(self.rng.integers(4))
            wave = np.sin((0.4 + 0.3 * band) * np.arange(32) + self.rng.uniform(0, 6.28))
            yield (wave + self.rng.normal(size=32)).astype("float32"), band


class BandNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), lr=2e-3)


if __name__ == "__main__":
    L.seed_everything(29)
    trainer = L.Trainer(
        max_steps=400, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(BandNet(), DataLoader(Bursts(29), batch_size=32, num_workers=2))
