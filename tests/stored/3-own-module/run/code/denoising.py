import torch
from lightning import LightningDataModule, LightningModule
from torch.utils.data import DataLoader

import zoo


class Denoiser(LightningModule):
    def __init__(self, d_ff: int = 4, lr: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.block = zoo.TransformerDecoderBlock(4, 2, d_ff)

    def training_step(self, batch):
        noisy, clean = batch
        return (self.block(noisy) - clean).square().mean()

    def validation_step(self, clean):
        self.log("val_loss", self.training_step([clean + 1, clean]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"])
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def add_noise(rows):
    clean = torch.stack(rows)
    return clean + torch.rand(clean.shape), clean


class Ramps(LightningDataModule):
    def setup(self, stage):
        self.rows = (torch.arange(120) % 7 - 3.0).view(10, 3, 4)

    def train_dataloader(self):
        return DataLoader(self.rows[:8], 2, shuffle=True, collate_fn=add_noise)

    def val_dataloader(self):
        return DataLoader(self.rows[8:], 2)
