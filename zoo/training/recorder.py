"""The rows of metrics.csv, and the watch for non-finite numbers that guards them."""

import csv
import io
import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from zoo.components.roles import Decoder
from zoo.errors import Diverged, ZooError
from zoo.files import write_text
from zoo.hardware import peak_flops
from zoo.models.gpt import GPT
from zoo.training.datamodule import TextData
from zoo.training.folder import Run
from zoo.training.internals import is_logging_step

Row = dict[str, Any]

VALIDATION = ("val_loss", "val_perplexity", "val_bpb")
COLUMNS = ("step", "tokens", "seconds", "train_loss", "grad_norm", "lr", "tokens_per_second", "mfu", *VALIDATION)
_FOR_LOGGERS = ("grad_norm", "lr", "tokens_per_second", "mfu")  # the model logs the losses itself


class Recorder(Callback):
    """Adds a row to `run.rows` at every logging step and validation. In between, it never waits for the device."""

    def __init__(self, run: Run, data: TextData) -> None:
        self.run, self.data, self.file = run, data, run.folder / "metrics.csv"
        self.unread: list[Tensor] = []  # the loss and gradient norm of each step since the last reading
        self.latest = (math.nan, math.nan)
        self.n_written = len(run.rows)
        self.step = self.clock_step = run.step
        self.seconds = run.rows[-1]["seconds"] if run.rows else 0.0
        self.clock = 0.0
        self.stop_asked = False

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        peak = peak_flops(trainer.strategy.root_device)
        self.peak_speed = peak and peak * trainer.world_size / flops_per_token(model.net, self.data.seq_len)
        if trainer.is_global_zero:  # rows written after the checkpoint go, and are made again
            write_text(self.file, ",".join(COLUMNS) + "\n" + _as_csv(self.run.rows))

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.restart_clock()

    def restart_clock(self) -> None:
        self.clock, self.clock_step = time.perf_counter(), self.step

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        self.stop_asked |= trainer.should_stop
        if trainer.global_step == self.step:  # a stop waits for the end of the step
            trainer.should_stop = False
            return
        self.step = trainer.global_step
        self.unread += [model.latest["train_loss"], model.latest["grad_norm"]]
        trainer.should_stop = self.stop_asked or self.step == trainer.max_steps  # Lightning validates at a stop
        if trainer.should_stop or is_logging_step(trainer, self.step):
            row = self._row(trainer)
            if trainer.loggers:
                model.log_dict({name: row[name] for name in _FOR_LOGGERS if name in row})

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        if not trainer.sanity_checking:  # a callback may monitor train_loss, and this may be no logging step
            trainer.callback_metrics["train_loss"] = torch.tensor(self._row(trainer)["train_loss"])

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf:
            return
        figures = {name: float(trainer.callback_metrics[name]) for name in VALIDATION}
        if not math.isfinite(figures["val_loss"]):
            raise Diverged("validation loss", self.step)
        if trainer.sanity_checking:  # over the whole split, so it is the score before training
            self.run.rows.append({"step": 0, "tokens": 0, "seconds": 0.0})
        self.run.rows[-1] |= figures

    def check_finite(self, trainer: Trainer) -> None:
        """Read the steps since the last reading, as means over all ranks, and stop at the first bad one."""
        if not self.unread:
            return
        values = trainer.strategy.reduce(torch.stack(self.unread).float(), reduce_op="sum") / trainer.world_size
        steps, self.unread = values.view(-1, 2).tolist(), []
        skips_overflows = getattr(trainer.precision_plugin, "scaler", None) is not None
        for step, (loss, norm) in enumerate(steps, start=self.step - len(steps) + 1):
            if not (math.isfinite(loss) and (math.isfinite(norm) or skips_overflows)):
                raise Diverged("gradient" if math.isfinite(loss) else "loss", step)
            self.latest = loss, norm

    def flush(self, trainer: Trainer) -> list[Row]:
        """Write and return the rows that are new. Called between steps, when a row has all its figures."""
        new, self.n_written = self.run.rows[self.n_written :], len(self.run.rows)
        if new and trainer.is_global_zero:
            _append(self.file, _as_csv(new))
        return new

    def _row(self, trainer: Trainer) -> Row:
        if self.run.rows and self.run.rows[-1]["step"] == self.step:
            return self.run.rows[-1]
        self.check_finite(trainer)
        elapsed, per_step = time.perf_counter() - self.clock, self.data.global_batch_size * self.data.seq_len
        self.seconds += elapsed
        speed = (self.step - self.clock_step) * per_step / elapsed
        row = {"step": self.step, "tokens": self.step * per_step, "seconds": round(self.seconds, 3)}
        row |= {"train_loss": self.latest[0], "grad_norm": self.latest[1], "tokens_per_second": round(speed, 1)}
        row["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        if self.peak_speed:
            row["mfu"] = round(speed / self.peak_speed, 4)
        self.run.rows.append(row)
        return row


def flops_per_token(net: Decoder, seq_len: int) -> int:
    """Forward and backward, counted as in the PaLM paper: 6 per weight, and attention as if it had no mask."""
    if not isinstance(net, GPT):
        return 6 * sum(parameter.numel() for parameter in net.parameters())
    layers = list(net.layers())
    weights = sum(parameter.numel() for module in (*layers, net.head) for parameter in module.parameters())
    return 6 * weights + 12 * len(layers) * net.head.in_features * seq_len


def _as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    csv.DictWriter(text, COLUMNS, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _append(file: Path, text: str) -> None:
    try:
        with file.open("a", encoding="utf-8", newline="") as stream:
            stream.write(text)
    except OSError as error:
        raise ZooError(f"Could not write {file}: {error.strerror}.") from None
