"""What the user sees of a run."""

import sys
import time
from typing import Any

import torch
from lightning import Trainer
from tqdm import tqdm

from zoo.components.roles import Decoder
from zoo.models.cost import parameter_counts
from zoo.training.callbacks.between_steps import BetweenSteps
from zoo.training.callbacks.recorder import Recorder
from zoo.training.history import Row
from zoo.training.source import BatchSource

_LAYOUTS = {"val_loss": ".4f", "val_perplexity": ".2f", "val_bpb": ".4f"}


def headline(net: Decoder, data: BatchSource, trainer: Trainer) -> str:
    total, active = parameter_counts(net)
    parameters = f"{total:,} parameters" + (f" ({active:,} active)" if active < total else "")
    device, precision = trainer.strategy.root_device, trainer.precision
    hardware = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    if trainer.world_size > 1:
        hardware = f"{trainer.world_size} x {hardware}, {type(trainer.strategy).__name__.removesuffix('Strategy')}"
    hardware += f", {'fp32' if precision == '32-true' else precision}"
    return f"{type(net).__name__}, {parameters} | {data} | {hardware}"


def figures(row: Row) -> str:
    layouts = _LAYOUTS | {name: ".4f" for name in sorted(row) if name.startswith("val_loss_")}  # a mixture's corpora
    return ", ".join(f"{name} {row[name]:{layout}}" for name, layout in layouts.items() if name in row)


class Display(BetweenSteps):
    """A progress bar on a terminal. Elsewhere, a plain line at each validation and at most every five seconds."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.first_step, self.started, self.shown = 0, 0.0, 0.0
        self.bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.first_step, self.started = trainer.global_step, time.monotonic()
        if trainer.is_global_zero and sys.stdout.isatty():
            layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}{remaining} left"
            sizes = {"total": trainer.max_steps, "initial": self.first_step}
            self.bar = tqdm(**sizes, bar_format=layout, file=sys.stdout, leave=False, dynamic_ncols=True)  # type: ignore[call-overload]

    def between_steps(self, trainer: Trainer, model: Any, ending: bool) -> None:
        row, step, total = self.recorder.new_row, trainer.global_step, trainer.max_steps
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        if row is None or not trainer.is_global_zero:
            return
        speed = f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s, " if row["step"] else ""
        speed += f"MFU {row['mfu']:.0%}, " if "mfu" in row else ""
        if self.bar is not None:
            self.bar.set_description_str(speed, refresh=False)
        if "val_loss" in row:
            self._line(f"step {step}/{total}: {speed}{figures(row)}")
        elif self.bar is None and (now := time.monotonic()) - self.shown >= 5:
            left = (now - self.started) / max(step - self.first_step, 1) * (total - step)
            self._line(f"step {step}/{total}: {speed}{tqdm.format_interval(left)} left")

    def _line(self, text: str) -> None:
        self.shown = time.monotonic()
        print(text, flush=True) if self.bar is None else self.bar.write(text, sys.stdout)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
