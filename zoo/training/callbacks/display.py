"""What the user sees of a run."""

import sys
import time
from typing import Any

from lightning import Trainer
from torch import nn
from tqdm import tqdm

from zoo.hardware import gpu_name
from zoo.models.cost import parameter_counts
from zoo.runs.folder import BEST, Run, worse_than_best
from zoo.runs.metrics import Row
from zoo.training.callbacks.recorder import Recorder
from zoo.training.internals import LeanCallback

_LAYOUTS = {"val_loss": ".4f", "val_perplexity": ".2f", "val_bpb": ".4f"}


def headline(net: nn.Module, data: object, trainer: Trainer) -> str:
    total, active = parameter_counts(net)
    parameters = f"{total:,} parameters" + (f" ({active:,} active)" if active < total else "")
    return f"{type(net).__name__}, {parameters} | {data} | {describe_devices(trainer)}"


def describe_devices(trainer: Trainer) -> str:
    device, precision = trainer.strategy.root_device, trainer.precision
    devices = f"cuda ({gpu_name(device)})" if device.type == "cuda" else device.type
    if trainer.world_size > 1:
        devices = f"{trainer.world_size} x {devices}, {type(trainer.strategy).__name__.removesuffix('Strategy')}"
    return f"{devices}, {'fp32' if precision == '32-true' else precision}"


def figures(row: Row) -> str:
    """A row's validation figures."""
    layouts = _LAYOUTS | {name: ".4f" for name in sorted(row) if name.startswith("val") and name not in _LAYOUTS}
    return ", ".join(f"{name} {row[name]:{layout}}" for name, layout in layouts.items() if name in row)


def outcome(run: Run, was_finished: bool) -> str:
    state = "Finished" if run.step >= run.max_steps else "Stopped early"
    scored = [row for row in run.history.rows if figures(row)]
    scores = f": {figures(scored[-1])}" if scored else "."
    lines = [f"{'This run is already finished' if was_finished else state} at step {run.step}{scores}"]
    if scored and scored[0]["step"] == 0 < scored[-1]["step"]:
        lines.append(f"Before training: {figures(scored[0])}")
    if run.breaches:
        lines.append(f"It trained despite a breach of {', '.join(run.breaches)}, so its scores may be too good.")
    if worse := worse_than_best(run.folder, run.parent):
        lines.append(f"{worse}\nThe best weights are in {run.folder / BEST}.")
    return "\n".join(lines)


class Display(LeanCallback):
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
        speed = f"loss {row['train_loss']:.3f}, " if "train_loss" in row else ""
        speed += f"{row['tokens_per_second']:,.0f} tokens/s, " if "tokens_per_second" in row else ""
        speed += f"MFU {row['mfu']:.0%}, " if "mfu" in row else ""
        if self.bar is not None:
            self.bar.set_description_str(speed, refresh=False)
        if figures(row):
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
