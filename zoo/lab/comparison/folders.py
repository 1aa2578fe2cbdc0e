"""Which folder under `runs/` holds a trial. That follows from what the folders hold, never from their names."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import yaml

from zoo.errors import ZooError
from zoo.files import read_json
from zoo.io import checkpoint
from zoo.lab.comparison.trial import DIVERGED, PLAN, Trial
from zoo.lab.comparison.variant import Outcome, stated_conditions
from zoo.optim.schedules import Schedule, WarmupStableDecay
from zoo.training.experiment import RULES, Settings, differences, is_code
from zoo.training.finding import stored_record
from zoo.training.folder import history_in
from zoo.training.history import History, Row


class RunFolders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.records = {folder: record for folder in sorted(root.glob("*/")) if (record := stored_record(folder))}
        self.given: dict[str, Path] = {}  # equal trials share a folder

    def place(self, trial: Trial) -> Trial:
        """Give the trial the folder that holds it, or else an empty one."""
        key = json.dumps([trial.experiment.identity, trial.plan], sort_keys=True, default=str)
        if key not in self.given:
            holders = [folder for folder, record in self.records.items() if _holds(folder, record, trial)]
            self.given[key] = holders[0] if holders else self._unused(trial.folder_name)
        trial.folder = self.given[key]
        return trial

    def _unused(self, name: str) -> Path:
        folders = (self.root / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return next(folder for folder in folders if not folder.exists() and folder not in self.given.values())


def stored_outcome(trial: Trial) -> Outcome | None:
    """None if a worker must look at the run: it is unfinished, it stopped early, or its metrics.csv is damaged."""
    if (trial.folder / DIVERGED).exists():
        return Outcome(trial.folder, None)
    rows, is_saved = _rows_in_metrics(trial.folder), (trial.folder / "loss.png").exists()  # the plot is written last
    is_complete = rows and rows[-1]["step"] == trial.variant.steps and "val_bpb" in rows[-1]
    return Outcome(trial.folder, rows) if is_complete and is_saved else None


def _holds(folder: Path, record: Settings, trial: Trial) -> bool:
    """A run of another length never matches. Grown from a decayed schedule, it would not score as a fresh one."""
    identity = record["identity"]
    if record["max_steps"] != trial.variant.steps or identity.get("seed_everything") != trial.seed:
        return False
    if trial.experiment.changes(identity):
        return False
    with suppress(ZooError, OSError, LookupError, TypeError, yaml.YAMLError):  # what cannot be read proves no match
        if (folder / PLAN).exists():
            return not differences(read_json(folder / PLAN), trial.plan)
        return RULES not in identity and _version_1_run_matches(folder, trial)
    return False


def _version_1_run_matches(folder: Path, trial: Trial) -> bool:
    """zoo 0.1 kept no plan. config.yaml has the conditions, and the logged rates show a run that grew."""
    variant, config = trial.variant, yaml.safe_load((folder / "config.yaml").read_text("utf-8"))
    if config["trainer"].get("max_time") or any(map(is_code, variant.conditions)):
        return False
    wanted = stated_conditions(variant.config)
    for key, value in stated_conditions(config).items():
        if value not in (wanted.get(key), variant.conditions.get(key)):  # as it was typed, or as the machine decides
            return False

    schedule = WarmupStableDecay(**{name: variant.config["model"][name] for name in Schedule.supplied})
    rows = [row for row in _rows_in_checkpoint(folder) or _rows_in_metrics(folder) if "lr" in row]
    shares = [row["lr"] / schedule(int(row["step"]) - 1, variant.steps) for row in rows]
    return bool(np.allclose(shares, shares[:1], rtol=1e-4, atol=0))


def _rows_in_metrics(folder: Path) -> list[Row]:
    """None at all from a file that is cut or garbled."""
    with suppress(OSError, ValueError, TypeError):
        text = (folder / "metrics.csv").read_text("utf-8")
        rows = History.parse(text).rows
        if text.endswith("\n") and all({"step", "tokens"} <= row.keys() for row in rows):
            return rows
    return []


def _rows_in_checkpoint(folder: Path) -> list[Row]:
    for path in checkpoint.candidates(folder):
        with suppress(checkpoint.DamagedCheckpoint):
            return history_in(checkpoint.read(path)).rows
    return []
