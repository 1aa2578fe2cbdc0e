"""A comparison's trials. Each is a run of `zoo fit`, in a folder under `runs/`."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from zoo.errors import Diverged, ZooError
from zoo.files import read_json
from zoo.lab.comparison import tuning
from zoo.lab.comparison.variant import INTERVAL, Variant, identity_of
from zoo.lab.runner import Outcome, Trial, edited_midway
from zoo.runs.folder import stored_record
from zoo.runs.identity import RULES, Settings, differences
from zoo.runs.planning import OtherExperiment

_FILE = "comparison.json"


class RunFolders:
    """Finds each trial's folder by what the folders hold, never by their names."""

    def __init__(self, root: Path) -> None:
        self.root = root
        runs = {folder: run for folder in sorted(root.glob("*/")) if (run := stored_record(folder))}
        self.outdated = [folder for folder, run in runs.items() if run["rules"] != [RULES]]
        self.records: dict[Path, Settings] = {}
        for folder, run in runs.items():
            with suppress(ZooError, OSError, LookupError, TypeError):  # a folder that cannot be read is never reused
                identity = read_json(folder / _FILE)["identity"]
                has_grown = run["max_steps"] != identity["trainer.max_steps"]
                if not has_grown and folder not in self.outdated:
                    self.records[folder] = {"identity": identity}

    def trial(self, variant: Variant, seed: int, doublings: int) -> Trial:
        """The variant's run on this seed, with its rates doubled so many times."""
        own = {"seed_everything": seed} | variant.rates(doublings) | variant.bases
        identity = replace(variant.identity, values=variant.identity.values | own | variant.length(variant.steps))
        is_tuning, factor = seed == tuning.SEED, f"{2.0**doublings:g}"
        folder = next((folder for folder, record in self.records.items() if not identity.changes(record)), None)
        if folder is None:
            folder = self._unused(f"{variant.label}-x{factor}" if is_tuning else f"{variant.label}-seed{seed}")
            self.records[folder] = {"identity": identity.values}

        settings = own | variant.length(variant.steps) | {"trainer.default_root_dir": str(folder)}
        wants_curve = (
            not is_tuning or INTERVAL in identity.values
        )  # if validations affect the run, tuning gets them too
        if wants_curve and not variant.has_interval:
            settings[INTERVAL] = math.ceil(variant.steps / 4)
        name = f"{variant.name}, tuning with rates x {factor}" if is_tuning else f"{variant.name}, seed {seed}"
        seconds = variant.seconds(validations=4 if wants_curve else 1)
        return Trial(name, identity, folder / _FILE, partial(_train, variant, settings), seconds)

    def _unused(self, name: str) -> Path:
        folders = (self.root / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return next(folder for folder in folders if not folder.exists() and folder not in self.records)


def _train(variant: Variant, settings: Settings, trial: Trial) -> Outcome:
    """Train the run, or what is left of it."""
    warnings.simplefilter("ignore")  # every run would repeat them
    folder = trial.file.parent
    try:
        job, config = variant.assemble(settings)
    except OtherExperiment:
        raise edited_midway("Its code, text or config") from None
    except ZooError as error:
        raise ZooError(f"{error}\nDelete {folder} to train that run afresh." if folder.exists() else error) from None
    keys = differences(trial.identity.values | settings, identity_of(job, config).values | settings)
    keys = [key for key in keys if not key.endswith("attribute)")]  # attributes may depend on the rates
    if changed := [key for key in keys if key not in variant.drawn]:
        raise edited_midway(changed[0])
    trial.record()
    try:
        job.train(config)
    except Diverged:
        return Outcome(job.history.rows, diverged=True)
    return Outcome(job.history.rows)
