"""A training step under `zoo fit` against the same model, optimizer and batches in a bare loop, at speedrun size."""

import contextlib
import io
import tempfile
import time
from statistics import median
from typing import Any

import torch
from lightning import Callback

from benchmarks.table import Row, show
from zoo.cli.assemble import assemble
from zoo.cli.settings import Settings
from zoo.data.sampler import gather, training_starts
from zoo.training.fitting import Job

STEPS, ROUNDS = 40, 25


class Stopwatch(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.started


def under_fit(job: Job) -> float:
    job.trainer.callbacks.append(watch := Stopwatch())
    with contextlib.redirect_stdout(io.StringIO()):
        job.train()
    return watch.seconds / STEPS


def bare(job: Job) -> float:
    net, data, optimizer = job.model.net, job.data, job.model.configure_optimizers()
    size, started = data.global_batch_size, time.perf_counter()
    for step in range(STEPS):
        starts = training_starts(range(step * size, (step + 1) * size), data.n_windows, data.seq_len, 0)
        batch = gather(data.store.train.tokens, starts, data.seq_len, None)
        with torch.autocast("cpu", torch.bfloat16, enabled=job.trainer.precision == "bf16-mixed"):
            loss = net(batch.tokens, targets=batch.targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (time.perf_counter() - started) / STEPS


def new_job(folder: str) -> Job:
    flags = ["--config=speedrun.yaml", f"--trainer.max_steps={STEPS}", f"--trainer.val_check_interval={STEPS}"]
    flags += ["--trainer.accelerator=cpu", "--trainer.limit_val_batches=1", f"--trainer.default_root_dir={folder}"]
    return assemble(Settings(flags))[0]


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [(under_fit(new_job(f"{scratch}/{n}")), bare(new_job(f"{scratch}/bare"))) for n in range(ROUNDS)]
    ours, plain = (median(times) for times in zip(*pairs, strict=True))
    extra = median(ours / plain for ours, plain in pairs) - 1
    return [Row("A step under `zoo fit`", f"{ours * 1e3:.1f} ms", f"{plain * 1e3:.1f} ms", f"{extra:+.1%}")]


if __name__ == "__main__":
    show(measure())
