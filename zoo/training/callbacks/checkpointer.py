"""When a run is saved, and how Lightning reaches our checkpoint files."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import CheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from zoo.errors import Diverged, ZooError
from zoo.io import checkpoint
from zoo.optim.shards import total_norm
from zoo.training.callbacks.between_steps import BetweenSteps
from zoo.training.callbacks.recorder import Recorder
from zoo.training.cluster import Ranks
from zoo.training.folder import Run


class Checkpointer(BetweenSteps):
    """Saves after each validation, at the end, and every so many steps or minutes. It goes after the recorder."""

    def __init__(
        self, run: Run, config: dict[str, Any], recorder: Recorder, ranks: Ranks, steps: int | None, minutes: float
    ) -> None:
        self.run, self.config, self.recorder, self.ranks = run, config, recorder, ranks
        self.every_steps, self.every_seconds = steps, minutes * 60
        self.is_enabled = True
        self.best_loss = min((row.get("val_loss", math.inf) for row in recorder.history.rows), default=math.inf)
        self.saved_step, self.saved_at = run.step, time.monotonic()

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if self.ranks.highest(trainer.global_step) != -self.ranks.highest(-trainer.global_step):
            raise ZooError(f"The ranks found different checkpoints in {self.run.folder}. All nodes must share it.")

    def between_steps(self, trainer: Trainer, model: Any, ending: bool) -> None:
        val_loss = (self.recorder.new_row or {}).get("val_loss", math.inf)
        is_best, self.best_loss = val_loss < self.best_loss, min(val_loss, self.best_loss)
        is_overdue = self.ranks.highest(time.monotonic() - self.saved_at > self.every_seconds)
        is_on_schedule = self.every_steps and trainer.global_step % self.every_steps == 0
        if ending or is_overdue or is_on_schedule or val_loss < math.inf:
            self.save(trainer, model, is_best)

    def save(self, trainer: Trainer, model: Any, is_best: bool = False) -> bool:
        """Save, unless this step is saved already. Returns whether there is progress on disk to resume from."""
        if self.is_enabled and (trainer.global_step > self.saved_step or is_best):
            with self.recorder.paused():
                self._write(trainer, model, is_best)
            self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
        return self.is_enabled and trainer.global_step > 0

    def _write(self, trainer: Trainer, model: Any, is_best: bool) -> None:
        self.recorder.check_finite(trainer)
        if not total_norm([weight.detach() for weight in model.parameters()]).isfinite():
            raise Diverged("weights", trainer.global_step)
        if is_best:  # first, since a run that resumes from last.ckpt would not come back to it
            trainer.save_checkpoint(self.run.last.with_name("best.ckpt"), weights_only=False)
        trainer.save_checkpoint(self.run.last, weights_only=False)
        if trainer.is_global_zero:
            self.run.write_record(saved=True)

    def on_save_checkpoint(self, trainer: Trainer, model: Any, saved: dict[str, Any]) -> None:
        saved["callbacks"].pop("Timer", None)  # max_time limits each command, so that the next one can go on
        saved["run"] = self.run.record() | {"config": self.config, "metrics": self.recorder.history.text}
        saved["run"]["tensorboard"] = [log.version for log in trainer.loggers if isinstance(log, TensorBoardLogger)]


class CheckpointFiles(CheckpointIO):
    """Atomic, checked files. Saving `last.ckpt` keeps the one before as `previous.ckpt`."""

    def __init__(self) -> None:
        super().__init__()
        self.last_is_intact = True

    def save_checkpoint(self, saved: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        path = Path(path)
        is_last = path.name == "last.ckpt"
        saved = apply_to_collection(saved, Tensor, Tensor.cpu)
        checkpoint.write(saved, path, path.with_name("previous.ckpt") if is_last and self.last_is_intact else None)
        self.last_is_intact |= is_last

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        if Path(path).name == ".temp.ckpt":  # the bare weights, which forked ranks hand back to a notebook
            return torch.load(path, weights_only=True)
        return checkpoint.read(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
