"""Every use of Lightning's loop internals, which may change between its releases. tests/training holds each."""

from typing import Any

from lightning import LightningModule, Trainer


class QuickModule(LightningModule):
    """Lightning notes the current hook's name dozens of times a step, which `nn.Module.__setattr__` makes slow."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


def is_logging_step(trainer: Trainer, step: int) -> bool:
    return step % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]


def skip_to_step(trainer: Trainer, step: int) -> None:
    """Set the counters as if `step` optimizer steps had been taken with today's accumulation."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step  # trainer.global_step
    loop.batch_progress.total.ready = step * trainer.accumulate_grad_batches  # when to validate
    loop._batches_that_stepped = step  # when to log, and the loggers' step
