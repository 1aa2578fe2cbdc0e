"""What the user sees of a run."""

import sys
import time
from typing import Any

import torch
from lightning import Trainer
from tqdm import tqdm

from zoo.components.roles import Decoder
from zoo.training.datamodule import TextData


def headline(net: Decoder, data: TextData, trainer: Trainer) -> str:
    parameters = sum(parameter.numel() for parameter in net.parameters())
    device, precision = trainer.strategy.root_device, trainer.precision
    hardware = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    if trainer.world_size > 1:
        hardware = f"{trainer.world_size} x {hardware}, {type(trainer.strategy).__name__.removesuffix('Strategy')}"
    return (
        f"{type(net).__name__}, {parameters:,} parameters | {data.corpus}, {len(data.store.train.tokens):,} + "
        f"{len(data.store.val.tokens):,} tokens | {hardware}, {'fp32' if precision == '32-true' else precision}"
    )


def figures(row: dict[str, Any]) -> str:
    return f"val_loss {row['val_loss']:.4f}, val_perplexity {row['val_perplexity']:.2f}, val_bpb {row['val_bpb']:.4f}"


class Display:
    """A progress bar on a terminal. Elsewhere, a plain line at each validation and at most every five seconds."""

    def __init__(self, step: int, total: int, enabled: bool) -> None:
        self.first_step, self.total, self.enabled = step, total, enabled
        self.started = self.shown = 0.0
        self.bar: tqdm | None = None

    def update(self, step: int, rows: list[dict[str, Any]]) -> None:
        if not self.enabled:
            return
        now = time.monotonic()
        if not self.started:
            self.started = now
            if sys.stdout.isatty():
                layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}{remaining} left"
                self.bar = tqdm(total=self.total, initial=step, bar_format=layout, file=sys.stdout, leave=False)
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        for row in rows:
            speed = f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s, " if row["step"] else ""
            speed += f"MFU {row['mfu']:.0%}, " if "mfu" in row else ""
            if self.bar is not None:
                self.bar.set_description_str(speed, refresh=False)
            if "val_loss" in row:
                self._line(f"step {step}/{self.total}: {speed}{figures(row)}")
            elif self.bar is None and now - self.shown >= 5:
                left = (now - self.started) / max(step - self.first_step, 1) * (self.total - step)
                self._line(f"step {step}/{self.total}: {speed}{tqdm.format_interval(left)} left")

    def _line(self, text: str) -> None:
        self.shown = time.monotonic()
        print(text, flush=True) if self.bar is None else self.bar.write(text, sys.stdout)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
