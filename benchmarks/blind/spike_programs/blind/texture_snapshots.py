"""Train a texture CNN with cosine warm restarts in Lightning."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

L.seed_everything(53)
labels = torch.randint(0, 6, (2000,))
patches = 0.35 * torch.randn(6, 1, 8, 8)[labels] + torch.randn(2000, 1, 8, 8)


class TextureNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 6))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4, nesterov=True)
        restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=126, T_mult=2, eta_min=1e-5)
        return [opt], [{"scheduler": restarts, "interval": "step"}]


trainer = L.Trainer(
    max_epochs=14, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(TextureNet(), DataLoader(TensorDataset(patches, labels), batch_size=32, shuffle=True))
