"""The moment at which a run may be saved or stopped."""

from typing import Any

from lightning import Trainer

from zoo.training.internals import LeanCallback


class BetweenSteps(LeanCallback):
    """Acts as a step is about to begin: by then the one before is wholly done, validation and logging included."""

    def between_steps(self, trainer: Trainer, model: Any, ending: bool) -> None:
        raise NotImplementedError

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, index: int) -> None:
        if index % trainer.accumulate_grad_batches == 0:
            self.between_steps(trainer, model, ending=False)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        self.between_steps(trainer, model, ending=True)


class StopBetweenSteps(LeanCallback):
    """Makes another callback's stop wait for the end of the step. It goes after those callbacks."""

    is_asked = False

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        self.is_asked |= trainer.should_stop
        step_is_done = (index + 1) % trainer.accumulate_grad_batches == 0
        is_last = trainer.global_step >= trainer.max_steps  # counts as a stop, since Lightning validates at a stop
        trainer.should_stop = step_is_done and (self.is_asked or is_last)
