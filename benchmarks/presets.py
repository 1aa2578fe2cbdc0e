"""Time to a loss: the presets against nanoGPT's CPU recipe, each as a whole process that starts with no token store."""

import argparse
import csv
import os
import tempfile
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from unittest import mock

import numpy as np
from matplotlib.figure import Figure

from benchmarks.table import Row, show
from benchmarks.timing import python
from zoo.hardware import cpu_name
from zoo.training import TextData

BASELINE = "nanoGPT's CPU recipe"
PRESETS = ("speedrun.yaml", "tiny_gpt.yaml", "shakespeare.yaml", "shakespeare_hybrid.yaml", "modern.yaml")


class Result(NamedTuple):
    seconds: float
    curve: list[tuple[float, float]]  # seconds of training, validation loss

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def run_baseline(path: str | None) -> Result:
    store = TextData(path).store
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/tokens.npz", train=store.train.tokens, val=store.val.tokens)
        seconds, output = python("-m", "benchmarks.nanogpt", f"{scratch}/tokens.npz")
    return Result(seconds, [(float(time), float(loss)) for time, loss in csv.reader(output.splitlines())])


def run_preset(name: str, path: str | None, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--config={name}", f"--seed_everything={seed}", f"--trainer.default_root_dir={scratch}/run"]
        flags += [f"--data.path={path}"] if path else []
        with mock.patch.dict(os.environ, ZOO_CACHE=f"{scratch}/cache"):
            seconds, _ = python("-m", "zoo", "fit", "--trainer.accelerator=cpu", *flags)
        with Path(scratch, "run/metrics.csv").open() as file:
            scored = [row for row in csv.DictReader(file) if row["val_loss"]]
    return Result(seconds, [(float(row["seconds"]), float(row["val_loss"])) for row in scored])


def race(path: str | None, seeds: int) -> dict[str, list[Result]]:
    """The baseline runs before and after the presets, so that a drift in the machine's speed hits both alike."""
    results: dict[str, list[Result]] = {BASELINE: [run_baseline(path)]}
    for seed in range(seeds):
        for name in PRESETS:
            results.setdefault(name, []).append(run_preset(name, path, seed))
    results[BASELINE].append(run_baseline(path))
    return results


def plot(results: dict[str, list[Result]], picture: str) -> None:
    """Each curve is shifted to end when its process does, so start-up and validation count against all its points."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds, whole process", ylabel="validation loss (nats per byte)")
    for name, runs in results.items():
        seconds, losses = np.mean([run.curve for run in runs], 0).T
        axes.plot(seconds + mean(run.seconds for run in runs) - seconds[-1], losses, "o-", markersize=4, label=name)
    for loss, device, indent in ((1.88, "a CPU", 0.4), (1.4697, "an A100", 0.02)):
        label = f"nanoGPT on {device}, as published"
        axes.axhline(loss, color="grey", linestyle=":")
        axes.text(indent, loss + 0.01, label, color="grey", fontsize=8, transform=axes.get_yaxis_transform())
    axes.set_xticks(ticks := [5, 10, 20, 50, 100, 200, 500], map(str, ticks))
    axes.set_title(f"Tiny Shakespeare, on two cores of {cpu_name()}")
    axes.legend()
    figure.savefig(picture)


def measure(path: str | None, seeds: int = 1, picture: str | None = None) -> list[Row]:
    """N is the baseline's mean time."""
    results = race(path, seeds)
    if picture:
        plot(results, picture)
    means = {
        name: (mean(run.loss for run in runs), mean(run.seconds for run in runs)) for name, runs in results.items()
    }
    plain_loss, unit = means.pop(BASELINE)
    rows = []
    for name, (loss, seconds) in means.items():
        ratio = f"{seconds / unit:.2f} N" + (f", {unit / seconds:.1f}x" if seconds < unit else "")
        rows.append(Row(name, f"{loss:.4f} in {seconds:.1f} s", f"{plain_loss:.4f} in {unit:.1f} s", ratio))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="by default the standard library's source")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--plot", help="a picture to write; its published losses are those on Tiny Shakespeare")
    args = parser.parse_args()
    show(measure(args.text, args.seeds, args.plot))
