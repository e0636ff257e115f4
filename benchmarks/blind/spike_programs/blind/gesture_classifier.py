"""Classify wrist gestures from IMU features in Lightning, with a lazy weight penalty."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(6)
labels = torch.randint(0, 8, (6400,))
features = torch.randn(8, 24)[labels] * 0.8 + torch.randn(6400, 24)


class Gestures(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 8))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y, label_smoothing=0.05)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step % 400 == 399:
            for p in self.parameters():
                p.grad.add_(p.detach().sign(), alpha=400 * 2e-3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


trainer = L.Trainer(
    max_epochs=7, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(Gestures(), DataLoader(TensorDataset(features, labels), batch_size=64, shuffle=True))
