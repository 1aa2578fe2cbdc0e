"""A run from start to end: find its folder, take up where it stopped, train."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer

from zoo.errors import ZooError, require_positive
from zoo.files import write_text
from zoo.training import experiment
from zoo.training.datamodule import TextData
from zoo.training.display import Display, headline
from zoo.training.folder import Run
from zoo.training.keeper import Keeper
from zoo.training.module import LanguageModel
from zoo.training.plot import plot_loss
from zoo.training.recorder import Recorder
from zoo.training.trainer import as_list, in_steps, make_trainer, quiet, short_errors


def fit(model: LanguageModel, data: TextData, **options: Any) -> Path:
    """Train, or resume, as `zoo fit` does, and return the run folder.

    Example:
        data = TextData("corpus.txt")
        folder = fit(LanguageModel(zoo.GPT(data.tokenizer.vocab_size)), data, max_steps=500)

    Args:
        model: What is trained, in place. A run that is already finished leaves it as it is; use `zoo.load(folder)`.
        data: What it is trained on.
        options: `seed` (of batches and dropout), `ckpt_path`, `save_every_steps`, `save_every_minutes`, and any
            option of `lightning.Trainer`.
    """
    job = Job(model, data, **options)
    job.train()
    return job.run.folder


class Job:
    """A run that is ready to train. Making one refuses whatever cannot work, and writes nothing."""

    def __init__(
        self,
        model: LanguageModel,
        data: TextData,
        *,
        name: str = "run",
        seed: int = 0,
        ckpt_path: str | Path | None = None,
        save_every_steps: int | None = None,
        save_every_minutes: float = 10.0,
        **trainer: Any,
    ) -> None:
        require_positive(save_every_steps=save_every_steps, save_every_minutes=save_every_minutes)
        self.model, self.data, data.seed = model, data, seed
        data.fit_to(model.net)
        options = in_steps(trainer, data)
        self.recipe = experiment.recipe(model, data, trainer | options)
        self.scratch = tempfile.TemporaryDirectory() if trainer.get("fast_dev_run") else None
        folder = self.scratch.name if self.scratch else options.get("default_root_dir")
        self.run = run = _plan(folder, name, experiment.identity(model, data, options), options["max_steps"], ckpt_path)

        options |= {"default_root_dir": run.folder, "callbacks": as_list(options.get("callbacks"))}
        if run.start:
            options["num_sanity_val_steps"] = 0
        with quiet():
            self.trainer = make_trainer(options)
        if self.trainer.precision == "16-true":
            raise ZooError("trainer.precision 16-true cannot hold the optimizer's state. Use 16-mixed or bf16-mixed.")
        _count_steps(self.trainer, data, options["val_check_interval"])
        self.trainer.strategy.checkpoint_io.last_is_whole = run.start == run.last  # type: ignore[attr-defined]

        shown = options.get("enable_progress_bar", True) and not self.trainer.progress_bar_callback
        self.display = Display(run.step, run.max_steps, shown and self.trainer.is_global_zero)
        recorder, saving = Recorder(run, data), options.get("enable_checkpointing", True)
        self.keeper = Keeper(recorder, self.display, self.recipe, saving, save_every_steps, save_every_minutes)
        self.trainer.callbacks += [recorder, self.keeper]  # type: ignore[attr-defined]

    def train(self, config: str | None = None) -> None:
        """Train to the end, or to a stop. `config` is the text of config.yaml."""
        run, leads = self.run, self.trainer.is_global_zero
        with ExitStack() as stack:
            if leads and not run.finished:
                stack.enter_context(run.claimed())
                write_text(run.folder / "config.yaml", config or yaml.safe_dump(self.recipe, sort_keys=False))
                (run.folder / "loss.png").unlink(missing_ok=True)
            if leads:
                print(headline(self.model.net, self.data, self.trainer), *run.notes, sep="\n", flush=True)
            if not run.finished:
                stack.callback(self.display.close)
                stack.callback(self.keeper.release_signals)
                with quiet(), short_errors():
                    self.trainer.fit(self.model, self.data, ckpt_path=run.start)
            if leads and run.folder.exists() and not (run.folder / "loss.png").exists():
                plot_loss(run.rows, run.folder / "loss.png")


def _plan(folder: str | None, name: str, identity: experiment.Settings, steps: int, ckpt: str | Path | None) -> Run:
    given = None if ckpt in (None, "last") else Path(ckpt)
    if folder is None and given and (given.parent.parent / "run.json").exists():
        folder = str(given.parent.parent)
    run = Run(Path(folder).expanduser(), identity, steps) if folder else Run.in_default_folder(name, identity, steps)
    run.plan(given)
    if run.finished and not run.folder.exists():
        raise ZooError(f"{given} is already at step {run.step}. To branch off from it, raise --trainer.max_steps.")
    if ckpt == "last" and not run.start:
        raise ZooError(f"--ckpt_path is last, but {run.folder} has no checkpoint. Leave it out to start the run.")
    return run


def _count_steps(trainer: Trainer, data: TextData, interval: Any) -> None:
    """Lightning counts `val_check_interval` in micro-batches. With none, the only validation is the one at the end."""
    _, per_step = data.divide(trainer.world_size)
    if interval is None or isinstance(interval, int):
        trainer.val_check_interval = (interval or trainer.max_steps) * per_step
    elif per_step * trainer.world_size > 1:
        raise ZooError("With several devices or micro-batches, trainer.val_check_interval must be a number of steps.")
