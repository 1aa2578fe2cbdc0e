"""From the options that Lightning's users know to a Trainer for a run that counts in optimizer steps."""

import math
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    DeviceStatsMonitor,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from zoo.errors import ZooError, require_choice, require_positive, require_within
from zoo.hardware import native_bf16
from zoo.registry import plain
from zoo.training.callbacks.checkpointer import CheckpointFiles
from zoo.training.cluster import cluster_plugins, require_all_ranks
from zoo.training.source import BatchSource
from zoo.training.strategies import FSDP2Strategy

# Where our defaults differ from Lightning's.
DEFAULTS: dict[str, Any] = {
    "log_every_n_steps": 10,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
_STRATEGIES = ("auto", "ddp", "fsdp2", "ddp_find_unused_parameters_true", "ddp_notebook", "ddp_fork")


def in_steps(given: dict[str, Any], data: BatchSource) -> dict[str, Any]:
    """Trainer options with everything that counts epochs turned into optimizer steps. This may shorten `data`."""
    options = DEFAULTS | {name: plain(value) for name, value in given.items() if value is not None}
    if options.pop("accumulate_grad_batches", 1) != 1:
        raise ZooError("trainer.accumulate_grad_batches is not used. Set data.global_batch_size and micro_batch_size.")
    if count := int(options.pop("fast_dev_run", 0)):
        options |= {"max_steps": count, "limit_val_batches": count, "logger": False, "enable_checkpointing": False}
    if overfit := options.pop("overfit_batches", 0):
        options |= {"limit_train_batches": overfit, "limit_val_batches": overfit}
    limits = {name: options.pop(name) for name in ("max_steps", "max_epochs") if name in options}
    limits = {name: value for name, value in limits.items() if value != -1}
    share, interval = options.pop("limit_train_batches", 1.0), options.get("val_check_interval")
    every_epochs = options.pop("check_val_every_n_epoch")
    require_positive(**limits, limit_train_batches=share, check_val_every_n_epoch=every_epochs)
    require_positive(log_every_n_steps=options["log_every_n_steps"])
    require_within(0, math.inf, gradient_clip_val=options.get("gradient_clip_val", 0))

    data.max_windows = None
    share = round(share) if share > 1 else share  # a count, also where it is written as 8.0
    if isinstance(share, int) or share < 1:
        data.max_windows = math.ceil(share * (data.global_batch_size if isinstance(share, int) else data.n_windows))
    epoch = data.n_windows / data.global_batch_size
    if "max_epochs" in limits or not limits:
        limits["max_epochs"] = math.ceil(limits.get("max_epochs", 1) * epoch)
    if min_epochs := options.pop("min_epochs", None):
        options["min_steps"] = max(options.get("min_steps", 0), math.ceil(min_epochs * epoch))
    if isinstance(interval, int | float):
        require_positive(val_check_interval=interval)
    if isinstance(interval, float):
        interval = math.ceil(interval * epoch) if interval <= 1 else round(interval)
    elif interval is None and every_epochs:
        interval = math.ceil(every_epochs * epoch)
    return options | {"max_steps": min(limits.values()), "val_check_interval": interval}


def make_trainer(given: dict[str, Any]) -> Trainer:
    """Unless told otherwise: the best accelerator, bf16 where it is native, DDP on several devices, and no logger."""
    options = {name: value for name, value in given.items() if value is not None}
    options |= {"logger": options.get("logger", False), "check_val_every_n_epoch": None}
    callbacks, plugins = (as_list(options.pop(name, None)) for name in ("callbacks", "plugins"))
    plugins.append(CheckpointFiles())
    plugins += cluster_plugins(plugins)
    if not isinstance(options["logger"], bool):
        options["logger"] = [_off_the_run_folder(logger, options) for logger in as_list(options["logger"])]
    if isinstance(strategy := options.get("strategy", "auto"), str):
        require_choice("trainer.strategy", strategy, _STRATEGIES)
        options["strategy"] = FSDP2Strategy() if strategy == "fsdp2" else strategy
    for callback in callbacks:
        _admit(callback, options)
    # We save and show progress ourselves, so Lightning is to add no callbacks for either.
    options["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    options["enable_progress_bar"] = any(isinstance(callback, ProgressBar) for callback in callbacks)
    try:
        if "precision" not in options and not any(isinstance(plugin, Precision) for plugin in plugins):
            probe = Trainer(accelerator=options.get("accelerator", "auto"), devices=1, barebones=True)
            options["precision"] = "bf16-mixed" if native_bf16(probe.strategy.root_device) else "32-true"
        trainer = Trainer(**options, callbacks=callbacks, plugins=plugins)
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise ZooError(f"The trainer's options cannot be used: {error}") from None
    require_all_ranks(trainer)
    return trainer


def _off_the_run_folder(logger: Any, options: dict[str, Any]) -> Any:
    """A CSVLogger that would overwrite the run's own metrics.csv goes into a folder below it."""
    folder = Path(options.get("default_root_dir", "."))
    is_in_the_way = isinstance(logger, CSVLogger) and Path(logger.log_dir).resolve() == folder.resolve()
    return CSVLogger(folder) if is_in_the_way and "default_root_dir" in options else logger


def _admit(callback: Any, options: dict[str, Any]) -> None:
    if isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
        raise ZooError(f"{type(callback).__name__} goes by epochs, and cannot be used: Lightning sees a run as one.")
    if isinstance(callback, WeightAveraging) and isinstance(options.get("strategy"), FSDP2Strategy):
        raise ZooError(f"{type(callback).__name__} needs the whole model on each device. Use ddp in place of fsdp2.")
    if isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) and not options["logger"]:
        raise ZooError(f"{type(callback).__name__} needs a logger. Add --trainer.logger true.")
    if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # keep it off the run's own last.ckpt
        callback.dirpath = str(Path(options.get("default_root_dir", "."), "checkpoints", "callback").absolute())


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
