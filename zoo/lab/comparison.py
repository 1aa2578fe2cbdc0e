"""Training every variant on every seed, each as a `zoo fit` of its own."""

import csv
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from zoo.errors import Diverged, ZooError
from zoo.files import write_text

if TYPE_CHECKING:
    from zoo.training.fitting import Job

Curve = list[dict[str, float]]


@dataclass
class Variant:
    name: str
    argv: list[str]
    folders: list[Path]  # one for each seed
    finished: list[bool] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: int = 0
    tokens: int = 0
    val_text: str = ""
    breaches: list[str] = field(default_factory=list)  # the checks that it fails, and was allowed to

    def arguments(self, seed: int) -> list[str]:
        return [*self.argv, f"--seed_everything={seed}", f"--trainer.default_root_dir={self.folders[seed]}"]

    def describe(self, job: "Job") -> None:
        self.settings = job.run.identity | {"trainer.max_steps": job.run.max_steps}
        self.settings["trainer.precision"] = job.trainer.precision
        self.parameters = sum(parameter.numel() for parameter in job.model.parameters())
        self.tokens = job.run.max_steps * job.data.global_batch_size * job.data.seq_len
        self.val_text = job.data.identity()["val_path (its text)"]
        self.breaches = job.run.breaches

    def diverged(self, seed: int) -> bool:
        return (self.folders[seed] / "diverged.txt").exists()

    def curve(self, seed: int) -> Curve:
        with (self.folders[seed] / "metrics.csv").open(encoding="utf-8", newline="") as file:
            return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def train_all(variants: list[Variant]) -> int:
    """Train what is left, seed by seed, so that a drift in the machine's speed hits all variants alike.

    Returns the number of the signal that stopped it, or 0.
    """
    runs = [(variant, seed) for seed in range(len(variants[0].folders)) for variant in variants]
    left = [(variant, seed) for variant, seed in runs if not (variant.finished[seed] or variant.diverged(seed))]
    if len(left) < len(runs):
        print(f"{len(runs) - len(left)} of {len(runs)} runs are already done.")
    started = time.monotonic()
    for index, (variant, seed) in enumerate(left):
        print(f"[{len(runs) - len(left) + index + 1}/{len(runs)}] {variant.name}, seed {seed}: ", end="", flush=True)
        status, errors, stop = _fit(variant.arguments(seed))
        if stop or status in (130, 143):
            print("interrupted")
            return stop or status - 128
        if status == Diverged.status:
            write_text(variant.folders[seed] / "diverged.txt", errors)
        elif status:
            raise ZooError(f"{variant.name}, seed {seed}, failed:\n{errors.strip().removeprefix('error: ')}")
        outcome = "diverged" if status else f"val_bpb {variant.curve(seed)[-1]['val_bpb']:.4f}"
        remaining = (time.monotonic() - started) / (index + 1) * (len(left) - index - 1)
        print(f"{outcome}, about {tqdm.format_interval(remaining)} left", flush=True)
    return 0


def _fit(arguments: list[str]) -> tuple[int, str, int]:
    """The run's exit status and errors, and the signal that we received and passed on, if any."""
    command, received = [sys.executable, "-m", "zoo", "fit", *arguments], [0]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:

        def pass_on(number: int, frame: Any) -> None:
            received[0] = number
            process.terminate()  # not SIGINT: the terminal has sent one, and a second would not wait for the save

        handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            _, errors = process.communicate()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return process.returncode, errors, received[0]
