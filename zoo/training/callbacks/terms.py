"""The losses, logged values and totals that parts hand out inside a user's own LightningModule."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

from lightning import Trainer
from torch import Tensor

from zoo.components.terms import Totals, collect
from zoo.training.callbacks.steps import StepEnd
from zoo.training.internals import LeanCallback, patched
from zoo.training.mesh import mesh_of


class CollectTerms(LeanCallback):
    """Applies the terms that `training_step` does not collect itself. It goes after `StepEnd`."""

    def __init__(self, step_end: StepEnd) -> None:
        self.step_end, self.totals, self.training = step_end, Totals(), ExitStack()

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        users_step = model.training_step

        @wraps(users_step)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            with collect() as terms:
                output = users_step(*args, **kwargs)
            if output is None or not terms.records:
                return output
            self.totals.add(terms)
            losses = terms.losses
            model.log_dict(losses | terms.logs)
            gradients_only = sum(loss - loss.detach() for loss in losses.values())  # train_loss keeps its value
            if isinstance(output, Tensor):
                return output + gradients_only
            return {**output, "loss": output["loss"] + gradients_only}

        self.training.enter_context(patched(model, {"training_step": training_step}))

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        if self.step_end.is_step_done and self.totals.values:
            self.totals.update_buffers(all_ranks=trainer.world_size > 1, is_repeat=mesh_of(trainer).slice_rank > 0)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        self.training.close()

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        self.training.close()
