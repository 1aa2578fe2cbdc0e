"""24 speedruns under `zoo compare`, against one `zoo fit` for each: `python -m benchmarks.compare [TEXT]`."""

import csv
import sys
import tempfile
from pathlib import Path

from benchmarks.table import Row, show
from benchmarks.timing import python

MLPS, SEEDS = ("MLP", "SwiGLU"), 12


def flags(text: str | None) -> list[str]:
    """Both sides validate once, at the end, as the preset does."""
    data = [f"--data.path={text}"] if text else ["--data.val_share=0.01"]
    return [*data, "--trainer.val_check_interval=120"]


def compare_seconds(text: str | None, out: str) -> float:
    variants = ["speedrun.yaml", f"--vary=model.net.block.mlp={','.join(MLPS)}", f"--seeds={SEEDS}"]
    seconds, _ = python("-m", "zoo", "compare", *variants, *flags(text), f"--out={out}")
    with Path(out, "runs.csv").open(encoding="utf-8") as file:
        assert len({row["folder"] for row in csv.DictReader(file)}) == len(MLPS) * SEEDS
    return seconds


def fit_seconds(text: str | None, mlp: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        own = [f"--model.net.block.mlp={mlp}", f"--seed_everything={seed}", f"--trainer.default_root_dir={run}"]
        return python("-m", "zoo", "fit", "--config=speedrun.yaml", *flags(text), *own)[0]


def measure(text: str | None = None) -> list[Row]:
    """Half of the baseline's runs come before ours and half after, so that a drift in speed hits both alike."""
    fit_seconds(text, MLPS[0], 0)  # tokenises the text
    runs = [(mlp, seed) for seed in range(SEEDS) for mlp in MLPS]
    plain = sum(fit_seconds(text, *run) for run in runs[: len(runs) // 2])
    with tempfile.TemporaryDirectory() as out:
        ours = compare_seconds(text, out)
    plain += sum(fit_seconds(text, *run) for run in runs[len(runs) // 2 :])
    return [Row("24 speedruns: `zoo compare`, `zoo fit`", f"{ours:.0f} s", f"{plain:.0f} s", f"{plain / ours:.2f}x")]


if __name__ == "__main__":
    show(measure(*sys.argv[1:2]))
