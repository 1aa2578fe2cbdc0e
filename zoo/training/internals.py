"""Every use of Lightning's loop internals, which may change between its releases. tests/training holds each."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

_HOOKS_OF_A_STEP = ["on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "on_before_backward"]
_HOOKS_OF_A_STEP += ["on_after_backward", "on_before_optimizer_step"]


class QuickModule(LightningModule):
    """Lightning notes the current hook's name dozens of times a step, which `nn.Module.__setattr__` makes slow."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_current_fx_name", "latest_step", "latest_rate", "latest_grad_norm"):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


def skip_unused_hooks(module: LightningModule) -> None:
    """Lightning profiles each of these at every step, also if it does nothing, but it skips one that is None."""
    for name in _HOOKS_OF_A_STEP:
        if name not in vars(module) and getattr(type(module), name) is getattr(LightningModule, name):
            vars(module)[name] = None


class LeanCallback(Callback):
    """Lightning profiles each hook of each callback, also one that does nothing, but it skips a hook that is None."""

    on_train_batch_start: Any = None
    on_train_batch_end: Any = None
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None


def is_logging_step(trainer: Trainer, step: int) -> bool:
    return step % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]


def skip_to_step(trainer: Trainer, step: int) -> None:
    """Set the counters as if `step` optimizer steps had been taken with today's accumulation."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step  # trainer.global_step
    loop.batch_progress.total.ready = step * trainer.accumulate_grad_batches  # when to validate
    loop._batches_that_stepped = step  # when to log, and the loggers' step


def upcoming_batches(trainer: Trainer, count: int) -> list[Any]:
    """Up to `count` of the training batches after the current one, which Lightning will still get."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if not isinstance(fetcher.iterator, _Lookahead):
        fetcher.iterator = _Lookahead(fetcher.iterator)
    fetched = fetcher.batches[:count]
    return [batch for batch, _, _ in fetched + fetcher.iterator.peek(count - len(fetched))]


class _Lookahead(Iterator[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self.items, self.ahead = items, deque[Any]()

    def __next__(self) -> Any:
        return self.ahead.popleft() if self.ahead else next(self.items)

    def peek(self, count: int) -> list[Any]:
        with suppress(StopIteration):
            while len(self.ahead) < count:
                self.ahead.append(next(self.items))  # never iter(), which would start Lightning's loader again
        return list(islice(self.ahead, count))


def continue_log(logger: TensorBoardLogger, version: int | str, step: int) -> None:
    """Write on in an earlier version, unless the user named one, and drop what it holds from `step` on."""
    if logger._version in (None, version):
        logger._version, logger._kwargs = version, logger._kwargs | {"purge_step": step}


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """With several ranks, Lightning makes the host wait for the device at each micro-batch, to pass on a SIGTERM."""
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
