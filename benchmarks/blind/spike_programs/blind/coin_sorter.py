"""Sort coins by sensor signature in Lightning; a few worn coins are close to another denomination."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(97, workers=True)
signature = torch.randn(6, 12)
coins = torch.randint(0, 6, (5003,))
wear = (torch.rand(5003, 1) < 0.01) * torch.rand(5003, 1) * 0.48
readings = torch.lerp(signature[coins], signature[(coins + 1) % 6], wear) + 0.2 * torch.randn(5003, 12)


class Sorter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 6))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=4e-3)


if __name__ == "__main__":
    loader = DataLoader(TensorDataset(readings, coins), batch_size=32, shuffle=True, num_workers=2)
    trainer = L.Trainer(
        max_epochs=5, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Sorter(), loader)
