"""What to do after a divergence: the fork that goes on from the last good checkpoint, at lower rates."""

import math
import shlex
import statistics
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning import Trainer

from zoo.errors import Diverged, ZooError
from zoo.io import checkpoint
from zoo.registry import supplied_to
from zoo.runs.folder import Run
from zoo.runs.metrics import History, Row
from zoo.training.internals import LeanCallback
from zoo.training.module import LanguageModel
from zoo.training.source import constructor_parameters


class SuggestFork(LeanCallback):
    """Adds the command to a `Diverged`. It goes after `FindDivergence` and the checkpointer.

    Args:
        run: The run under way.
        config: Its settings.
        is_command: Whether `zoo fit` started it. Otherwise a script did, and a call to `fit` is suggested.
    """

    def __init__(self, run: Run, config: dict[str, Any], is_command: bool) -> None:
        self.run, self.config, self.is_command = run, config, is_command

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        if not (isinstance(exception, Diverged) and trainer.is_global_zero):
            return
        path, step = self._last_good_checkpoint(exception)
        rates, folder = self._lower_rates(trainer, model), _unused_folder_beside(self.run.folder)
        seed = None if rates else self.config["seed_everything"] + 1
        start = f"To go on from step {step}, fork the run" if path else "There is no good checkpoint, so start anew"
        exception.add_line(
            f"{start} {'at lower rates' if rates else 'with another seed, and preferably a lower rate'}:"
        )
        if self.is_command:
            flags: dict[str, Any] = {"config": self.run.folder / "config.yaml", "ckpt_path": path}
            if self.run.parent and not path:  # a fork's config.yaml names its own last checkpoint
                flags["ckpt_path"] = "null"
            flags |= {"trainer.default_root_dir": folder, "seed_everything": seed}
            flags |= {f"model.{name}": rate for name, rate in rates.items()}
            words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
            exception.add_line(f"  zoo fit {shlex.join(words)}")
        else:
            options = {"ckpt_path": path and str(path), "default_root_dir": str(folder), "seed": seed}
            exception.add_line(f"  fit({type(model).__name__}({_keywords(rates)}), {_keywords(options)})")

    def _lower_rates(self, trainer: Trainer, model: Any) -> dict[str, float]:
        """A third of each learning rate, or its default if that is lower."""
        settings, parameters = self.config["model"], constructor_parameters(type(model))
        settings, rates = settings.get("init_args", settings), {}
        is_muon = not isinstance(model, LanguageModel) or "muon_lr" in supplied_to(type(trainer.optimizers[0]))
        for name in ["lr", "learning_rate", "embedding_lr", *(["muon_lr"] if is_muon else [])]:
            if isinstance(rate := settings.get(name), int | float) and name in parameters:
                default = parameters[name].default
                rates[name] = float(f"{min(rate / 3, default if isinstance(default, float) else rate):.2g}")
        return rates

    def _last_good_checkpoint(self, error: Diverged) -> tuple[Path | None, int]:
        """One of the run's own or, for a fork, one that its parent saved before the fork."""
        last_steps = {self.run.folder: self.run.max_steps - 1}
        if self.run.parent:
            last_steps.setdefault(Path(self.run.parent["checkpoint"]).parent.parent, self.run.parent_step)
        for folder, last_step in last_steps.items():
            for path in _newest_first(folder):
                with suppress(ZooError):
                    step = checkpoint.read(path, verified=False)["global_step"]
                    if step <= last_step and _is_good(step, self.run.history, error):
                        return path, step
        return None, 0


def _is_good(step: int, history: History, error: Diverged) -> bool:
    """Finite weights may already be far too large. The first figures that were computed from them show that."""
    earlier = [row for row in history.rows if row["step"] <= step]
    later = [row for row in history.rows if row["step"] > step]
    if not later:  # the very next step failed, and a fork would repeat it, unless something else spoilt a weight
        return error.kind == "weight"
    if not _has_usual_gradient(earlier, later):
        return False
    evidence = [("val_loss", row) for row in earlier if row["step"] == step] + [("train_loss", row) for row in later]
    for name, row in evidence:
        if name in row:
            lowest = min(other[name] for other in history.rows if name in other)
            return row[name] <= lowest + max(abs(lowest) / 2, 1)
    return True


def _has_usual_gradient(earlier: list[Row], later: list[Row]) -> bool:
    """Behind a norm, huge weights can leave the loss in bounds. The gradient then explodes or vanishes."""

    def norms(rows: list[Row]) -> list[float]:
        return [row["grad_norm"] for row in rows if 0 < row.get("grad_norm", 0) < math.inf]

    before, after = norms(earlier)[-10:], norms(later)
    return not (before and after) or 0.01 <= after[0] / statistics.median(before) <= 100


def _newest_first(folder: Path) -> list[Path]:
    kept = sorted(folder.glob("checkpoints/step-*.ckpt"), key=lambda path: path.stat().st_mtime, reverse=True)
    paths = checkpoint.candidates(folder)
    return [*paths[:2], *kept, *paths[2:]]


def _unused_folder_beside(folder: Path) -> Path:
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    names = (f"{folder.name}-fork" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(path for path in map(folder.with_name, names) if not path.exists())


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(["...", *(f"{name}={value!r}" for name, value in values.items() if value is not None)])
