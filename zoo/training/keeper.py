"""What makes a run resumable: saving and stopping only between steps, and randomness that needs no saving."""

import math
import signal
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from torch.nn.parallel import DistributedDataParallel

from zoo.data.sampler import mix
from zoo.errors import Diverged, Interrupted, ZooError
from zoo.optim.shards import whole
from zoo.training.display import Display
from zoo.training.experiment import Settings
from zoo.training.recorder import Recorder
from zoo.training.strategies import mean_in_rank_order


class Keeper(Callback):
    """Acts as a step is about to begin: by then the one before is wholly done, validation and logging included."""

    def __init__(
        self, recorder: Recorder, display: Display, recipe: Settings, saving: bool, steps: int | None, minutes: float
    ) -> None:
        self.recorder, self.display, self.run, self.recipe = recorder, display, recorder.run, recipe
        self.saving, self.every_steps, self.every_seconds = saving, steps, minutes * 60
        self.best = min((row.get("val_loss", math.inf) for row in self.run.rows), default=math.inf)
        self.saved_step, self.saved_at = self.run.step, time.monotonic()
        self.signal = 0
        self.handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        # Ranks agree over the CPUs, which does not make a GPU wait. It also fails at once when a rank has died.
        self.group = dist.new_group(backend="gloo") if trainer.world_size > 1 else None
        if isinstance(trainer.model, DistributedDataParallel) and trainer.world_size > 2 and model.device.type == "cpu":
            trainer.model.register_comm_hook(None, mean_in_rank_order)  # two terms have the same sum in either order
        highest, lowest = self._highest(trainer.global_step, -trainer.global_step)
        if highest != -lowest:
            raise ZooError(f"The ranks found different checkpoints in {self.run.folder}. All nodes must share it.")
        if threading.current_thread() is threading.main_thread():
            self.handlers = {
                number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
            }
        self.signal = signal.SIGTERM if trainer.received_sigterm else self.signal

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def release_signals(self) -> None:
        if signal.SIGINT in self.handlers:  # Lightning puts SIGTERM back
            signal.signal(signal.SIGINT, self.handlers[signal.SIGINT])

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # which Lightning would turn into exit status 1
            raise Interrupted(signal.SIGINT, "Stopped at once. The same command resumes from the last checkpoint.")
        if trainer.world_size > 1 and isinstance(exception, RuntimeError) and "by peer" in str(exception):
            raise ZooError("Another rank has died. The same command resumes from the last checkpoint.") from exception

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        turn = index % trainer.accumulate_grad_batches
        if turn == 0:
            self._between_steps(trainer, model, ending=False)
        seed = mix(self.recorder.data.seed, trainer.global_step, turn, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if (device := trainer.strategy.root_device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        self._between_steps(trainer, model, ending=True)

    def _between_steps(self, trainer: Trainer, model: Any, ending: bool) -> None:
        step = self.run.step = trainer.global_step
        rows = self.recorder.flush(trainer)
        self.display.update(step, rows)
        stop, overdue = self._highest(self.signal, time.monotonic() - self.saved_at > self.every_seconds)
        val_loss = rows[-1].get("val_loss", math.inf) if rows else math.inf
        on_schedule = self.every_steps and step % self.every_steps == 0
        is_best, self.best = val_loss < self.best, min(val_loss, self.best)
        due = ending or stop or overdue or on_schedule or val_loss < math.inf
        if self.saving and due and (step > self.saved_step or is_best):
            self._save(trainer, model, is_best)
        if rows:  # validating and saving are not training time
            self.recorder.restart_clock()
        if stop and not ending:
            saved = f"Saved at step {step}. The same command resumes." if self.saving and step else "Nothing to save."
            raise Interrupted(stop, f"Stopped by {signal.Signals(stop).name}. {saved}")

    def _highest(self, *values: int) -> list[int]:
        if self.group is None:
            return list(values)
        dist.all_reduce(tensor := torch.tensor(values), dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def _save(self, trainer: Trainer, model: Any, is_best: bool) -> None:
        self.recorder.check_finite(trainer)
        if not whole(torch.nn.utils.get_total_norm(list(model.parameters()))).isfinite():
            raise Diverged("weights", trainer.global_step)
        if is_best:  # first, since a run that resumes from last.ckpt would not come back to it
            trainer.save_checkpoint(self.run.last.with_name("best.ckpt"), weights_only=False)
        trainer.save_checkpoint(self.run.last, weights_only=False)
        if trainer.is_global_zero:
            self.run.write_record(saved=True)
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def on_save_checkpoint(self, trainer: Trainer, model: Any, saved: dict[str, Any]) -> None:
        saved["callbacks"].pop("Timer", None)  # max_time limits each command, so that the next one can go on
        run = self.run
        saved["run"] = {
            "identity": run.identity,
            "max_steps": run.max_steps,
            "config": self.recipe,
            "metrics": run.rows,
        }
