"""The block in a LightningModule of your own, for a task that is not text: forecasting the next value of a series."""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import zoo


def noisy_waves(count: int, length: int = 33) -> Tensor:
    frequency, phase = 0.3 + 0.6 * torch.rand(count, 1), 2 * torch.pi * torch.rand(count, 1)
    return torch.sin(frequency * torch.arange(length) + phase) + 0.05 * torch.randn(count, length)


class Forecaster(lightning.LightningModule):
    def __init__(self, width: int = 32, length: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.places = nn.Parameter(0.5 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(zoo.TransformerDecoderBlock(width, 4, 2 * width) for _ in range(2)))
        self.head = nn.Linear(width, 1)

    def forward(self, series: Tensor) -> Tensor:
        """(B, T) values -> (B, T) forecasts, each of the value that comes next."""
        return self.head(self.blocks(self.embed(series[..., None]) + self.places)).squeeze(-1)

    def training_step(self, series: Tensor) -> Tensor:
        return nn.functional.mse_loss(self(series[:, :-1]), series[:, 1:])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.005)


def main() -> tuple[float, float]:
    lightning.seed_everything(0)
    model, held_out = Forecaster(), noisy_waves(512)
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True)
    trainer.fit(model, DataLoader(noisy_waves(12_800), batch_size=32))
    with torch.no_grad():
        past, future = held_out[:, :-1], held_out[:, 1:]
        error, baseline = (nn.functional.mse_loss(guess, future).item() for guess in (model(past), past))
    print(f"Mean squared error: {error:.3f}, against {baseline:.3f} for repeating the last value")
    return error, baseline


if __name__ == "__main__":
    main()
