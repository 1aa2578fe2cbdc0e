"""The rows of metrics.csv, and the watch for non-finite numbers that guards them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from zoo.errors import Diverged
from zoo.hardware import peak_flops
from zoo.models.cost import flops_per_token
from zoo.training.callbacks.between_steps import BetweenSteps
from zoo.training.history import VALIDATION, History, Row
from zoo.training.internals import is_logging_step

_NOT_FOR_LOGGERS = ("step", "tokens", "seconds")


class Recorder(BetweenSteps):
    """Adds a row to the history at every logging step and validation. In between, it never waits for the device."""

    def __init__(self, history: History, file: Path, seq_len: int, batch_size: int) -> None:
        self.history, self.file = history, file
        self.seq_len, self.tokens_per_step = seq_len, seq_len * batch_size
        self.open_row: Row | None = None  # the current step's, which a validation may yet add to
        self.new_row: Row | None = None  # the one that has just been finished, for the callbacks after this one
        self.returned: list[Tensor] = []  # what `training_step` has returned in this step
        self.unread: list[Tensor] = []  # the loss and gradient norm of each step since the last reading
        self.latest = (math.nan, math.nan)
        self.seconds = history.rows[-1]["seconds"] if history.rows else 0.0
        self.clock, self.clock_step = 0.0, 0

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        peak = peak_flops(trainer.strategy.root_device)
        self.peak_speed = peak and peak * trainer.world_size / flops_per_token(model.net, self.seq_len)
        if trainer.is_global_zero:  # rows written after the checkpoint go, and are made again
            self.history.write(self.file)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.clock, self.clock_step = time.perf_counter(), trainer.global_step

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What happens inside is not training time."""
        started = time.perf_counter()
        yield
        self.clock += time.perf_counter() - started

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        if model.latest_step is None and outputs and "loss" in outputs:  # a subclass has its own training_step
            self.returned.append(outputs["loss"])
        if (index + 1) % trainer.accumulate_grad_batches:
            return
        if model.latest_step is None:  # Lightning has divided each by their number
            loss, self.returned = sum(self.returned, torch.zeros((), device=model.device)), []
        else:
            loss = model.latest_step.losses["train_loss"]
            loss = loss if trainer.world_size == 1 else loss * trainer.world_size
        self.unread += [loss, torch.zeros_like(loss) if model.latest_grad_norm is None else model.latest_grad_norm]
        if trainer.should_stop or is_logging_step(trainer, trainer.global_step):
            row = self._row(trainer, model)
            if trainer.loggers:
                unlogged = row.keys() - model.logged_names - set(_NOT_FOR_LOGGERS)
                model.log_dict({name: row[name] for name in sorted(unlogged)})

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        if not trainer.sanity_checking:  # a callback may monitor train_loss, and this may be no logging step
            row = self._row(trainer, model)
            self._take_logged(trainer, model, row)
            trainer.callback_metrics["train_loss"] = torch.tensor(row["train_loss"])

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps != math.inf:
            model.logged_names.clear()
            return
        if self.open_row is None:  # a sanity check over the whole split is the score before training
            self.open_row = {"step": 0, "tokens": 0, "seconds": 0.0}
        model.logged_names |= trainer.callback_metrics.keys() & set(VALIDATION)
        self._take_logged(trainer, model, self.open_row)
        if not math.isfinite(self.open_row.get("val_loss", 0)):
            raise Diverged("validation loss", trainer.global_step)

    def between_steps(self, trainer: Trainer, model: Any, ending: bool) -> None:
        self.new_row, self.open_row = self.open_row, None
        if self.new_row is not None:
            self._take_logged(trainer, model, self.new_row)
            self.history.append(self.new_row, self.file if trainer.is_global_zero else None)
            self.clock, self.clock_step = time.perf_counter(), trainer.global_step  # validating is not training time

    def check_finite(self, trainer: Trainer) -> None:
        """Read the steps since the last reading, as means over all ranks, and stop at the first bad one."""
        if not self.unread:
            return
        values = trainer.strategy.reduce(torch.stack(self.unread).float(), reduce_op="sum") / trainer.world_size
        steps, self.unread = values.view(-1, 2).tolist(), []
        skips_overflows = getattr(trainer.precision_plugin, "scaler", None) is not None
        for step, (loss, norm) in enumerate(steps, start=trainer.global_step - len(steps) + 1):
            if not (math.isfinite(loss) and (math.isfinite(norm) or skips_overflows)):
                raise Diverged("gradient" if math.isfinite(loss) else "loss", step)
            self.latest = loss, norm

    def _row(self, trainer: Trainer, model: Any) -> Row:
        if self.open_row is not None:
            return self.open_row
        self.check_finite(trainer)
        step, elapsed = trainer.global_step, time.perf_counter() - self.clock
        self.seconds += elapsed
        speed = (step - self.clock_step) * self.tokens_per_step / elapsed
        row = {"step": step, "tokens": step * self.tokens_per_step, "seconds": round(self.seconds, 3)}
        row |= {} if model.latest_step is None else model.latest_step.values
        row |= {"train_loss": self.latest[0], "tokens_per_second": round(speed, 1)}
        row["lr"] = (
            float(trainer.optimizers[0].param_groups[0]["lr"]) if model.latest_rate is None else model.latest_rate
        )
        if model.latest_grad_norm is not None:
            row["grad_norm"] = self.latest[1]
        if self.peak_speed:
            row["mfu"] = round(speed / self.peak_speed, 4)
        self.open_row = row
        return row

    def _take_logged(self, trainer: Trainer, model: Any, row: Row) -> None:
        """Add what has gone through `self.log` since the last row, as Lightning has reduced it."""
        if names := model.logged_names - row.keys():
            known = trainer.callback_metrics
            row |= {name: float(known[name]) for name in sorted(names) if name in known}
            names = {name for name in names if name not in known}  # a mean over the epoch comes at the run's end
        model.logged_names = names
