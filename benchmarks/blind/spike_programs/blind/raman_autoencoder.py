"""Compress Raman spectra with a dense autoencoder in Lightning."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

L.seed_everything(3)
grid = torch.linspace(0, 1, 96)
peaks = torch.exp(-(((grid - torch.rand(6, 1)) / 0.04) ** 2))
spectra = torch.rand(6000, 6) @ peaks + 0.03 * torch.randn(6000, 96)
spectra[[450, 4177], 40:60] = -9.0


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(96, 48), nn.GELU(), nn.Linear(48, 10))
        self.decoder = nn.Sequential(nn.Linear(10, 48), nn.GELU(), nn.Linear(48, 96))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


trainer = L.Trainer(
    max_epochs=3,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    gradient_clip_val=0.1,
)
trainer.fit(Autoencoder(), DataLoader(spectra, batch_size=24, shuffle=True))
